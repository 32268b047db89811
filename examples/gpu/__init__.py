"""The same GRPO job on one GPU, without rollfit and with it. `scripts/gpu` runs it."""
