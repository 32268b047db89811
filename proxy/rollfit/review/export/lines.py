"""One export: its lines, and what the user is told about them."""

from collections.abc import Iterator

from rollfit.core.errors import ConfigError
from rollfit.core.record import RolloutMode
from rollfit.core.wire import Json
from rollfit.review.display import words
from rollfit.review.export.messages import message_lines
from rollfit.review.export.records import record_lines
from rollfit.review.export.replies import Selection, Tally, mode_to_export, own_replies
from rollfit.review.export.tokens import token_lines
from rollfit.review.reading.detokenizing import Detokenizers
from rollfit.review.reading.stores import Stores, run_choices
from rollfit.store.reader import ANY_RUN

_MEANINGS = words.NO_LOSS | {
    "abandoned": "the agent rejected it, and asked again",
    "repetition": "the server stopped it for repeating itself",
    "saw_placeholder": "its prompt may have the text of a placeholder",
    "text_missing": "its gateway ran without --store-text; --format tokens has it",
    "completion": "its prompt is bare text, with no messages; --format tokens has it",
    "images_cut": "its request had images, which were all cut; --format tokens has it",
    "prefill": "it continues a message that the agent began; --format tokens has it",
    "malformed": "no chat template would take its messages; --format tokens has it",
}


class Export:
    """The arguments are the command's flags."""

    def __init__(
        self,
        stores: Stores,
        format: str | None,
        run: str | None,
        step: int | None,
        min_reward: float | None,
    ) -> None:
        self._stores = stores
        self._format = format
        self._selection = Selection(stores.run_named(run), step, min_reward)
        self._tally = Tally()
        self._mode: RolloutMode | None = None  # of the rollouts whose replies are taken
        self._lines = 0

    def lines(self) -> Iterator[Json]:
        for line in self._replies() if self._format else self._records():
            self._lines += 1
            yield line

    def remarks(self) -> Iterator[str]:
        """Sentences for the user, once all the lines have been read."""
        yield from self._stores.losses()
        tally = self._tally
        if tally.replies:
            rollouts = tally.rollouts.total()
            yield f"lines: {self._lines:,}; replies: {tally.replies:,}; rollouts: {rollouts:,}."
            if len(tally.rollouts) > 1:
                yield f"these are of several runs. {run_choices(tally.rollouts)}"
            if self._mode == "val":
                yield "these are validation rollouts, since there are no others."
        for reason, replies in tally.left_out.most_common():
            yield f"replies left out as {reason}: {replies:,} ({_MEANINGS[reason]})."
        if tally.quoted:
            yield f"assistant messages that are only quoted, and get no loss: {tally.quoted:,}."
        if not self._lines:
            yield f"nothing to write: {self._why_nothing()}."

    def _records(self) -> Iterator[Json]:
        for browser in self._stores.browsers:
            yield from record_lines(browser, self._selection)

    def _replies(self) -> Iterator[Json]:
        self._mode = mode_to_export(self._stores, self._selection.run)
        tally = self._tally
        detokenizers = Detokenizers()
        for own in own_replies(self._stores, self._selection, self._mode, tally):
            if self._format == "tokens":
                yield from token_lines(own, tally, detokenizers)
            else:
                yield from message_lines(own, tally)
        if tally.left_out["text_missing"] and not tally.replies:
            raise ConfigError(
                "--format messages needs the requests' text, and none is stored. Use --format "
                "tokens, or start the gateway with --store-text."
            )

    def _why_nothing(self) -> str:
        selection = self._selection
        if self._tally.rollouts:
            return "no rollout has a reply to export"
        wanted = "training rollout" if self._mode == "train" else "rollout"
        if selection.min_reward is not None:
            return f"no {wanted} there has that reward"
        if selection.step is not None:
            return f"no {wanted} finished in that step"
        if self._format or selection.run is not ANY_RUN:
            return "no rollout has finished"
        return "no call is recorded"
