"""The dataset's rows for the prompts that a `rollout_func` was given.

TRL passes only the prompts. They cannot be looked up in the dataset: tasks often share a prompt, a
dataset may be a stream, and `evaluate` takes any. So the rows are read from the call that is
running the `rollout_func`, which leaves the trainer as TRL made it.
"""

import sys
import traceback
from collections.abc import Sequence
from typing import Any

from trl import GRPOTrainer

from rollfit.core.errors import ConfigError
from rollfit.training.plugin.task_images import column_images, parts_of
from rollfit.training.trl.every_row import EveryRowTrainer
from rollfit.training.trl.rows import ONLY_EVERY_ROW


def current_tasks(trainer: GRPOTrainer) -> list[dict[str, Any]]:
    """EveryRowTrainer hides the images from TRL's own method, so its call has the whole rows."""
    kind = EveryRowTrainer if isinstance(trainer, EveryRowTrainer) else GRPOTrainer
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is kind._generate_and_score_completions.__code__:
            return [dict(row) for row in frame.f_locals["inputs"]]
    raise ConfigError(
        "RolloutFunc found no batch of GRPOTrainer's. Give it to the trainer as its rollout_func, "
        "and call it from no other thread."
    )


def check_no_images(tasks: Sequence[dict[str, Any]]) -> None:
    """TRL would add a column's images to rows that may have others, or none."""
    for task in tasks:
        messages = task["prompt"] if isinstance(task["prompt"], list) else []
        if column_images(task) or parts_of(messages, "image", "image_url"):
            raise ConfigError(
                f"A task has an image. {ONLY_EVERY_ROW} If a column `image` or `images` holds "
                "something else, rename it."
            )
