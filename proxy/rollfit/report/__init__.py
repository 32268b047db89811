"""What a store says about a run: summarised once, then shown in the terminal or as a page."""
