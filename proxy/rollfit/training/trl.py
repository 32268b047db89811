"""The public path of TRL's adapter."""

from rollfit.training.trainers.trl import recorded_reward, rollout_rows

__all__ = ["recorded_reward", "rollout_rows"]
