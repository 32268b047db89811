"""Give a step's rows their pixels, just before SkyRL makes its batch.

Pixels are far larger than files, so groups that wait for a step, and evaluations, have none.
"""

from collections.abc import Sequence
from copy import copy
from functools import cached_property

import torch
from skyrl.train.config import SkyRLTrainConfig
from skyrl.train.generators.base import GeneratorOutput
from transformers import AutoProcessor

from rollfit.core.errors import ConfigError
from rollfit.training.plugin.vision import Vision
from rollfit.training.samples import Row

_TAKEN = ("pixel_values", "image_grid_thw")
_OF_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_OF_EACH_TOKEN = ("loss_masks", "rewards", "rollout_logprobs")
_REMEDY = (
    "Serve the trainer's model, and give min_pixels, max_pixels and the like in "
    "generator.inference_engine.engine_init_kwargs.mm_processor_kwargs, which reaches the trainer "
    "too. Servers that you start need the same in --mm-processor-kwargs."
)


class Pixels:
    def __init__(self, cfg: SkyRLTrainConfig) -> None:
        self._cfg = cfg

    def added(self, output: GeneratorOutput, rows: Sequence[Row]) -> GeneratorOutput:
        """A row with no image gets a blank one after its response, where no token can see it.

        The model fails on a micro-batch whose pixels are empty.
        """
        if not any(row.image_spans for row in rows):
            return output
        blank_ids, blank = self._vision.blank()
        output = {name: copy(field) for name, field in output.items()}
        output |= {name: [] for name in _TAKEN}
        for index, row in enumerate(rows):
            images = row.images
            self._vision.check_all(row, images)
            if not images:
                _lengthen(output, index, blank_ids)
            for name, tensor in _taken(self._vision.inputs(images or [blank])).items():
                output[name].append(tensor)
        return output

    @cached_property
    def _vision(self) -> Vision:
        """On first use, since a job with only text needs no torchvision."""
        path = self._cfg.trainer.policy.model.path
        processor = AutoProcessor.from_pretrained(path, trust_remote_code=True)  # type: ignore[no-untyped-call]
        engine = self._cfg.generator.inference_engine.engine_init_kwargs
        return Vision(processor, engine.get("mm_processor_kwargs") or {}, _REMEDY)


def _lengthen(output: GeneratorOutput, index: int, ids: list[int]) -> None:
    output["response_ids"][index] = output["response_ids"][index] + ids
    for name in _OF_EACH_TOKEN:
        if output[name] is not None:
            output[name][index] = output[name][index] + [0] * len(ids)


def _taken(inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    of_images = {name: tensor for name, tensor in inputs.items() if name not in _OF_TEXT}
    if of_images.keys() != set(_TAKEN):
        raise ConfigError(
            f"SkyRL gives a model only {' and '.join(_TAKEN)}, and this one needs "
            f"{', '.join(of_images)}. Train a model of Qwen's kind, or use verl or TRL."
        )
    return of_images
