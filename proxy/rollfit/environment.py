"""Read environment variables, in one way for the gateway, the commands and the client."""

import os


def variable(name: str) -> str | None:
    """None if it is unset or empty."""
    return without_line_end(os.environ.get(name, "")) or None


def without_line_end(value: str) -> str:
    """A file from Windows leaves a carriage return in a value, and a mounted secret a newline."""
    return value.rstrip("\r\n")
