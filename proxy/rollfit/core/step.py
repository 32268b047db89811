"""What is known of a step as a whole, beside its rollouts."""

from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct

T = TypeVar("T")
Salt = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}\Z")]


def name_of(rollout_id: str, attempt_id: str | None) -> str:
    """The name under which a Training knows one attempt at a rollout."""
    return f"{rollout_id}/{attempt_id}" if attempt_id else rollout_id


class Soundness(Struct, frozen=True):
    """Whether one store's rollouts of a step are those that the trainer meant."""

    unfinished: int  # training rollouts that were opened for it
    is_mixed: bool  # some finished before the weight version went back, and some after


class Training(Struct, frozen=True, kw_only=True):
    """How the trainer took a step, so that a person who reads the store sees the same figures.

    The other fields say what the options alone cannot. They know each rollout by `name_of`.
    """

    options: dict[str, Any] = {}  # the fields of BatchOptions
    taken: set[str] | None = None  # the rollouts that it took; None if it is yet to be trained
    # The calls, by their position, that a predicate in `conversations` refused.
    unselected: dict[str, list[int]] = {}
    # Why rows did not reach the trainer, and which: their indexes, or None for all.
    left_out: dict[str, tuple[str, list[int] | None]] = {}
    # The trainer's own advantages, where they are not GRPO's. One that is missing is not known.
    advantages: dict[str, float] | None = None

    def followed_by(self, later: "Training") -> "Training":
        """Both together, since a trainer may take a step in several batches, or take it again."""
        again = later.taken or set()

        def merged(earlier: dict[str, T], new: dict[str, T]) -> dict[str, T]:
            return {name: each for name, each in earlier.items() if name not in again} | new

        advantages = None
        if later.advantages is not None:
            advantages = merged(self.advantages or {}, later.advantages)
        return Training(
            options=later.options,
            taken=(self.taken or set()) | again,
            unselected=merged(self.unselected, later.unselected),
            left_out=merged(self.left_out, later.left_out),
            advantages=advantages,
        )

    def of_only(self, names: set[str]) -> "Training":
        """What this says of these rollouts. Each store keeps only the part about its own."""

        def own(by_name: dict[str, T]) -> dict[str, T]:
            return {name: each for name, each in by_name.items() if name in names}

        return Training(
            options=self.options,
            taken=(self.taken or set()) & names,
            unselected=own(self.unselected),
            left_out=own(self.left_out),
            advantages=None if self.advantages is None else own(self.advantages),
        )

    def for_a_later_step(self) -> "Training":
        options = self.options | {"weight_version": None}
        return Training(options=options, advantages=None if self.advantages is None else {})


class Taken(Struct, frozen=True, forbid_unknown_fields=True):
    """What a trainer tells its gateways of a batch."""

    training: Training
    moved: list[str] = []  # the ids of its rollouts that were opened for another step
    cache_salt: Salt | None = None  # a new one, in case the trainer announces no update
