"""What servers speak."""
