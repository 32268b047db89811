"""The public path of the padded batch, which stored pickles name."""

from rollfit.training.layouts.padded import Arrays, Batch, build_batch

__all__ = ["Arrays", "Batch", "build_batch"]
