"""A gateway in front of vLLM or SGLang that fits, flags and records the calls of RL agents."""

__version__ = "0.3.0"
