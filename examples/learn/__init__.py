"""Train a tiny agent with GRPO through rollfit and real vLLM. README.md here is the guide."""
