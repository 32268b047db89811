"""A GRPOTrainer that trains all of a rollout's rows, and gives the rollout one vote.

TRL still sees one sequence for each rollout, whose completion is its rows' responses end to end. So
its batches, advantages, losses and metrics stay its own. Only the logprobs are computed here: row
by row, each after its own prompt, and then laid end to end in the same way.

A forward pass takes no more rows than TRL's would, so memory does not grow with their number. Where
that needs several passes, their graphs cannot all be kept until the loss. Then the passes run first
without a graph, the loss gives a gradient for each logprob, and each pass runs again to carry its
share of that gradient into the weights.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray
from trl import GRPOTrainer
from trl.trainer.utils import pad

from rollfit.core.errors import ConfigError
from rollfit.core.record import Image
from rollfit.training.plugin.vision import Vision
from rollfit.training.samples import Row, minimal_row
from rollfit.training.samples.images import decode

ROWS = "rollfit_rows"  # the key under which a batch holds each rollout's rows
_IMAGE_COLUMNS = ("image", "images")
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # a processor's marks on image tokens
_REMEDY = (
    "Start vLLM on the trainer's model, and give min_pixels, max_pixels and the like both to its "
    "--mm-processor-kwargs and to the processor that you pass as processing_class."
)


class RowInputs(NamedTuple):
    """A row as every process gets it. Its images stay files until a forward pass needs them."""

    prompt: NDArray[np.int32]
    response: NDArray[np.int32]
    images: Sequence[tuple[bytes, Image]] = ()


class _Scores(NamedTuple):
    """What a forward pass gives. TRL asks for the last two only at times."""

    logprobs: torch.Tensor
    entropies: torch.Tensor | None
    router_loss: torch.Tensor | None


class _TrainingPass(NamedTuple):
    rows: Sequence[RowInputs]
    scores: _Scores


class EveryRowTrainer(GRPOTrainer):  # type: ignore[misc]
    """Takes GRPOTrainer's arguments. Its `rollout_func` must be a RolloutFunc."""

    _rollouts: Sequence[Sequence[RowInputs]]  # of the batch that is being scored, in its order
    _to_repeat: Sequence[_TrainingPass] = ()
    _has_images = False  # whether any process has an image in the batch that is being scored

    def portable(self, rollouts: Sequence[Sequence[Row]]) -> list[list[RowInputs]]:
        """Each rollout's rows, checked, for processes that may not reach the gateway."""
        files: dict[str, bytes] = {}  # rows share these, also when they are pickled

        def inputs_of(row: Row) -> RowInputs:
            if new := {each.file: each for each in row.image_spans if each.file not in files}:
                files.update(zip(new, row.read_files(new), strict=True))
                decoded = ((decode(files[name], span), span) for name, span in new.items())
                self._vision.check(row, decoded)
            images = [(files[each.file], each) for each in row.image_spans]
            return RowInputs(row.prompt, row.response, images)

        return [list(map(inputs_of, rows)) for rows in rollouts]

    @cached_property
    def _vision(self) -> Vision:
        return Vision(self.processing_class, {}, _REMEDY)

    def _generate(self, prompts: list[Any]) -> Any:
        generated = super()._generate(prompts)
        prompt_ids, completion_ids, _, _, _, _, extra_fields, *_ = generated
        if not self.model.training:
            pairs = zip(prompt_ids, completion_ids, strict=True)
            self._rollouts = [[RowInputs(np.array(ids), np.array(more))] for ids, more in pairs]
        elif ROWS in extra_fields:
            self._rollouts = extra_fields.pop(ROWS)
        else:
            raise ConfigError("EveryRowTrainer needs rollout_func=RolloutFunc(...).")
        return generated

    def _generate_and_score_completions(self, inputs: list[Any]) -> Any:
        """TRL shuffles and splits a list along with the tensors."""
        # TRL would score every row with its task's images, and a row has its own.
        texts = [{k: v for k, v in task.items() if k not in _IMAGE_COLUMNS} for task in inputs]
        batch = super()._generate_and_score_completions(texts)
        return batch | {ROWS: self._rollouts}

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        self._rollouts = inputs[ROWS]
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        passes, self._to_repeat = self._to_repeat, ()
        if not passes:
            return loss
        loss.backward()  # only as far as the scores
        for earlier in passes[:-1]:
            self._backward(self._repeat(model, earlier))
        last = self._repeat(model, passes[-1])
        return loss.detach() + (last - last.detach())  # the loss's value, with that pass's gradient

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        **_: Any,
    ) -> _Scores:
        shares = self._split(batch_size or len(input_ids))
        repeats = torch.is_grad_enabled() and len(shares) > 1
        with torch.set_grad_enabled(torch.is_grad_enabled() and not repeats):
            passes = [
                _TrainingPass(rows, self._forward(model, rows, compute_entropy, compute_aux_loss))
                for rows in shares
            ]
        if repeats:
            self._to_repeat = passes
            for tensor in chain.from_iterable(each.scores for each in passes):
                if tensor is not None:
                    tensor.requires_grad_()

        logprobs, entropies, router_losses = zip(
            *(each.scores for each in passes if each.rows), strict=True
        )
        return _Scores(
            self._by_rollout(logprobs, shares, logits_to_keep),
            self._by_rollout(entropies, shares, logits_to_keep) if compute_entropy else None,
            torch.stack(router_losses).mean() if compute_aux_loss else None,
        )

    def _split(self, most: int) -> list[list[RowInputs]]:
        """The rows of each pass. All processes must make as many, so the last may have none."""
        rows = list(chain.from_iterable(self._rollouts))
        own = [math.ceil(len(rows) / most), any(row.images for row in rows)]
        of_all = self.accelerator.gather(torch.tensor([own], device=self.accelerator.device))
        count, self._has_images = of_all.amax(dim=0).tolist()
        return [rows[index * most : (index + 1) * most] for index in range(count)]

    def _forward(
        self, model: Any, rows: Sequence[RowInputs], entropies: bool, router_loss: bool
    ) -> _Scores:
        pad_token_id = self._tokenizer.pad_token_id
        filler = minimal_row(pad_token_id)
        rows = rows or [RowInputs(filler.prompt, filler.response)]
        prompts, responses = [row.prompt for row in rows], [row.response for row in rows]
        images = [[decode(*image) for image in row.images] for row in rows if row.images]
        if self._has_images and not images and self.accelerator.num_processes > 1:
            blank_ids, blank = self._vision.blank()
            prompts.append(np.array(blank_ids))
            responses.append(filler.response)
            images.append([blank])
        left, right = self._padded(prompts, "left"), self._padded(responses, "right")
        ids = torch.cat([left, right], dim=1)
        attended = ids >= 0
        logprobs, row_entropies, loss = super()._get_per_token_logps_and_entropies(
            partial(model, **self._image_inputs(images, ids)) if images else model,
            ids.where(attended, pad_token_id),
            attended.long(),
            right.size(1),
            compute_entropy=entropies,
            compute_aux_loss=router_loss,
        )
        count = len(rows)  # without the blank image's
        return _Scores(logprobs[:count], row_entropies[:count] if entropies else None, loss)

    def _image_inputs(self, images: list[list[PIL.Image.Image]], ids: torch.Tensor) -> Any:
        """The pixels, and the marks from which the model works out each token's position."""
        inputs = self._vision.inputs(*images)
        of_images = inputs.pop("input_ids")
        del inputs["attention_mask"]
        for name in inputs.keys() & _TOKEN_TYPES:
            pads = of_images[inputs[name] == 1].unique()
            inputs[name] = torch.isin(ids, pads.to(ids.device)).long()
        return self._prepare_input(inputs)

    def _padded(self, ids: Sequence[NDArray[np.int32]], side: str) -> torch.Tensor:
        """Padded to one length with -1."""
        tensors = [torch.tensor(each, dtype=torch.long) for each in ids]
        return pad(tensors, -1, side, self.pad_to_multiple_of).to(self.accelerator.device)

    def _by_rollout(
        self, by_pass: Sequence[torch.Tensor], shares: Sequence[Sequence[RowInputs]], width: int
    ) -> torch.Tensor:
        lines = zip(chain.from_iterable(by_pass), chain.from_iterable(shares), strict=True)
        by_row: Iterator[torch.Tensor] = (line[: len(row.response)] for line, row in lines)
        joined = [torch.cat(list(islice(by_row, len(rows)))) for rows in self._rollouts]
        return torch.stack(
            [torch.nn.functional.pad(each, (0, width - len(each))) for each in joined]
        )

    def _repeat(self, model: Any, earlier: _TrainingPass) -> torch.Tensor:
        """A number whose gradient is this pass's share of the loss's."""
        first = earlier.scores
        asked = first.entropies is not None, first.router_loss is not None
        again = self._forward(model, earlier.rows, *asked)
        total = 0 * again.logprobs.sum()  # a pass with no rows still needs its backward pass
        for old, new in zip(first, again, strict=True):
            if old is not None and old.grad is not None:
                total = total + (old.grad * new).sum()
        return total

    def _backward(self, loss: torch.Tensor) -> None:
        """As the Trainer's, but DeepSpeed must not take it for the last before a step."""
        accelerator = self.accelerator
        keywords = {}
        if self.is_deepspeed_enabled:
            keywords["scale_wrt_gas"] = False
        is_last, accelerator.sync_gradients = accelerator.sync_gradients, False
        accelerator.backward(loss, **keywords)
        accelerator.sync_gradients = is_last
