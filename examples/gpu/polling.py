"""Makes the generation times of the two jobs comparable."""

from typing import Any

from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer


class QuickPolling(ReplayBuffer):  # type: ignore[misc]
    """verl looks for ended rollouts every two seconds, and counts that wait as generation.

    rollfit's sampler wakes when they end, so it would seem faster for that alone.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.poll_interval = 0.02
