"""Order and pad rows so that no rank or micro-batch is empty or wholly masked."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rollfit.core.errors import ConfigError
from rollfit.core.record import Rollout
from rollfit.training.options import BatchOptions
from rollfit.training.rows import Row


@dataclass(frozen=True)
class Entry:
    """A row, and what the batch says about it."""

    row: Row
    rollout: Rollout
    uid: str
    reward: float = 0.0
    advantage: float = 0.0
    reason: str = ""


def arrange(
    entries: Sequence[Entry], padding: Entry, options: BatchOptions, counts: Counter[str]
) -> list[Entry]:
    """Rows that split into equal, contiguous shares, each of which has a token to train on.

    A share is a micro-batch, or without a micro-batch size a rank. Each token that carries loss
    still does so exactly once.
    """
    if options.ranks == 1 and options.micro_batch_size is None:
        return list(entries)
    live = [entry for entry in entries if entry.row.trainable]
    masked = [entry for entry in entries if not entry.row.trainable]
    shares, size = _shape(len(entries), options)
    if len(live) < shares:
        # Too few to go round. The masked rows have had their say in the advantages: keep those
        # that fit in place of padding.
        shares, size = _shape(len(live), options)
        while len(live) < shares:
            _split_largest(live, shares)
            counts["rows_split"] += 1
        room = shares * size - len(live)
        counts["rows_left_out"] = len(masked[room:])
        masked = masked[:room]
    counts["rows_padding"] = shares * size - len(live) - len(masked)
    deck = live + masked + [padding] * counts["rows_padding"]
    return [entry for share in range(shares) for entry in deck[share::shares]]


def _shape(rows: int, options: BatchOptions) -> tuple[int, int]:
    """The number of shares, and the rows in each."""
    per_rank = -(-rows // options.ranks)
    size = options.micro_batch_size or per_rank
    return options.ranks * -(-per_rank // size), size


def _split_largest(live: list[Entry], shares: int) -> None:
    """Replace a row by two with the same ids, which take half of its loss each."""
    index = max(range(len(live)), key=lambda index: sum(live[index].row.mask))
    entry = live[index]
    mask = entry.row.mask
    trained = [position for position, flag in enumerate(mask) if flag]
    if len(trained) < 2:
        raise ConfigError(
            f"The batch has {len(live)} tokens to train on, too few for {shares} micro-batches "
            "or ranks. Collect more rollouts for each step."
        )
    middle = trained[len(trained) // 2]
    halves = mask[:middle] + [0] * (len(mask) - middle), [0] * middle + mask[middle:]
    live[index : index + 1] = [replace(entry, row=replace(entry.row, mask=half)) for half in halves]
