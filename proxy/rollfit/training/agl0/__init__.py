"""Agent Lightning 0.2 and 0.3.

adapter  the trace adapter, which hands the trainer the turns that are sound
rows     predicts how 0.3 merges turns into rows, to choose those that merge well
"""

from rollfit.training.agl0.adapter import Adapter

__all__ = ["Adapter"]
