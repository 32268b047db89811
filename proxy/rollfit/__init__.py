"""A gateway in front of vLLM that fits, flags and records the calls of RL agents."""

__version__ = "0.1.0"
