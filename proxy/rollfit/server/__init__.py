"""The HTTP side: inference, control and operations routes."""
