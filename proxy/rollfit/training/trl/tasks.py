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

_SCORING = GRPOTrainer._generate_and_score_completions.__code__
_IMAGE_COLUMNS = ("image", "images")


def current_tasks() -> list[dict[str, Any]]:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is _SCORING:
            return [dict(row) for row in frame.f_locals["inputs"]]
    raise ConfigError(
        "RolloutFunc found no batch of GRPOTrainer's. Give it to the trainer as its rollout_func, "
        "and call it from no other thread."
    )


def check_no_images(tasks: Sequence[dict[str, Any]]) -> None:
    for column in _IMAGE_COLUMNS:
        if any(task.get(column) not in (None, []) for task in tasks):
            raise ConfigError(
                f"TRL would add the images in the column {column!r} to rows that have no place for "
                "them. Rename the column. Turns that saw an image are not trained on."
            )
