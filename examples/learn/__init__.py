"""Train a tiny agent with GRPO through rollfit and real vLLM. docs/learning.md is the guide."""
