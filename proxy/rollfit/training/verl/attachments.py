"""What verl's tasks and rows hold beside text and ids: images, and routed experts."""

import asyncio
from collections.abc import Sequence
from typing import Any

import numpy as np
from verl.experimental.agent_loop import AgentLoopOutput, AgentLoopWorker
from verl.utils.tokenizer import get_processor_token_id

from rollfit.training.plugin.experts import routes_of, stand_in_route
from rollfit.training.plugin.task_images import filled, parts_of
from rollfit.training.plugin.vision import Vision
from rollfit.training.samples import Row

_REMEDY = (
    "Give the image settings, such as min_pixels and max_pixels, in data.mm_processor_kwargs or in "
    "the model's preprocessor_config.json. Both reach the servers and the trainer."
)


class Attachments:
    def __init__(self, worker: AgentLoopWorker, *, replays_routes: bool) -> None:
        self._worker = worker
        self._vision = Vision(worker.processor, worker._get_mm_processor_kwargs(), _REMEDY)
        self._stand_in = stand_in_route(worker.model_config.hf_config) if replays_routes else None

    async def sendable(self, task: dict[str, Any]) -> dict[str, Any]:
        """With its images as data URLs, loaded and resized as for verl's own agent loops."""
        messages = task["prompt"]
        if not isinstance(messages, list) or not parts_of(messages, "image"):
            return task
        worker = self._worker
        patch_size = self._vision.processor.image_processor.patch_size
        images, *_ = await worker.dataset_cls.process_multi_modal_info(
            messages, image_patch_size=patch_size, config=worker.config.data
        )
        return task | {"prompt": await asyncio.to_thread(filled, messages, images)}

    def any_in(self, rows: Sequence[Row]) -> bool:
        return self._stand_in is not None or any(row.image_spans for row in rows)

    async def add(self, output: AgentLoopOutput, row: Row) -> None:
        """This fetches files. verl makes the pixels and the positions, and a teacher's inputs."""
        if row.image_spans:
            images = await asyncio.to_thread(lambda: row.images)
            # Not in that thread, since verl uses the same processor on this one.
            self._vision.check_all(row, images)
            output.multi_modal_data = {"images": images}
        if self._stand_in is not None:
            routes = await asyncio.to_thread(routes_of, row, self._stand_in)
            output.routed_experts = routes.astype(np.int16)

    def without_pads(self, ids: Sequence[int]) -> list[int]:
        """For a row that is only shown. verl would look for an image behind each run of pads."""
        processor = self._worker.processor
        if processor is None:
            return list(ids)
        pads = {get_processor_token_id(processor, kind) for kind in ("image", "video")}
        return [token for token in ids if token not in pads]
