"""Checks of a live rollfit and its upstream, each with a remedy."""
