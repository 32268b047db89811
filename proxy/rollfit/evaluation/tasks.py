"""Read a file of tasks: JSON Lines, a JSON array or Parquet, whatever the file is called.

The whole file is checked before anything is played. Its tasks are copied to a temporary file
meanwhile, so that they take no memory, may come from a pipe, and cannot change while they are
played.
"""

import io
import json
import pickle
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from rollfit.core.errors import ConfigError
from rollfit.training.plugin.task_images import with_images_in_prompt
from rollfit.training.plugin.tasks import task_id

_PARQUET_MAGIC = b"PAR1"
_PARQUET_BATCH_ROWS = 256
_MOST_PROBLEMS = 10
_FORMATS = "Tasks are JSON Lines with one object on each line, a JSON array of objects, or Parquet."

_Row = tuple[str, Any]  # its place, such as "line 3", and its value or a _Problem


class _Problem(str):
    """Stands in for a row that cannot be read."""


class Task(NamedTuple):
    id: str
    # The name of its group. It changes with the columns, so an edited task is played again.
    group: str
    columns: dict[str, Any]


class Tasks:
    """The tasks of a file, in its order. One loop at a time may go through them."""

    def __init__(self, ids: dict[str, str], copy: IO[bytes]) -> None:
        self.ids = ids  # by group
        self._copy = copy

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Task]:
        self._copy.seek(0)
        for group, name in self.ids.items():
            yield Task(name, group, pickle.load(self._copy))


@contextmanager
def read_tasks(path: Path) -> Iterator[Tasks]:
    """Raises ConfigError, which names the bad lines."""
    with tempfile.TemporaryFile() as copy:
        try:
            with path.open("rb") as file:
                ids = _check_and_copy(_rows(file), copy, path)
        except OSError as error:
            problem = f"Cannot read the tasks in {path} ({error.strerror or error})."
            raise ConfigError(f"{problem} {_FORMATS}") from None
        yield Tasks(ids, copy)


def _check_and_copy(rows: Iterator[_Row], copy: IO[bytes], path: Path) -> dict[str, str]:
    """Returns each task's id, by its group."""
    ids: dict[str, str] = {}
    first_with: dict[str, tuple[str, str]] = {}  # by id, the place and digest of its first task
    copies: Counter[str] = Counter()
    problems: list[str] = []
    for place, row in rows:
        if len(problems) == _MOST_PROBLEMS:
            problems.append("The rest of the file was not checked.")
            break
        if not isinstance(row, dict):
            problem = row if isinstance(row, _Problem) else "it is not a JSON object"
            problems.append(f"{place}: {problem}.")
            continue
        try:
            row = with_images_in_prompt(row)
        except ConfigError as error:
            problems.append(f"{place}: {error}")
            continue
        name = task_id(row)
        digest = task_id([row])  # in a list, the column `id` is one more value to digest
        first_place, first_digest = first_with.setdefault(name, (place, digest))
        if digest != first_digest:
            problems.append(
                f"{place}: its id {name!r} is also that of {first_place}, which is another task. "
                "Give each task its own id, or rename the column."
            )
            continue
        # As under a trainer, a task that the file repeats is played again, as another group.
        copies[digest] += 1
        ids[f"{digest}-{copies[digest]}"] = name
        pickle.dump(row, copy)
    if problems:
        raise ConfigError("\n  ".join([f"{path} has bad tasks. {_FORMATS}", *problems]))
    if not ids:
        raise ConfigError(f"{path} has no task. {_FORMATS}")
    return ids


def _rows(file: io.BufferedReader) -> Iterator[_Row]:
    start = file.peek(len(_PARQUET_MAGIC))
    if start.startswith(_PARQUET_MAGIC):
        return _parquet_rows(file)
    # Bytes that are no text are kept, so that the error can name their line.
    text = io.TextIOWrapper(file, json.detect_encoding(start), errors="surrogateescape")
    return _json_rows(text)


def _json_rows(text: IO[str]) -> Iterator[_Row]:
    lines = ((number, line) for number, line in enumerate(text, 1) if not line.isspace())
    try:
        for index, (number, line) in enumerate(lines):
            if index == 0 and line.lstrip().startswith("["):
                yield from _array_items(line + text.read(), number)
            else:
                yield _parsed(line.rstrip("\n"), number)
    except UnicodeDecodeError:
        yield "its end", _Problem("the file stops within a character")


def _array_items(document: str, first_line: int) -> Iterator[_Row]:
    place, items = _parsed(document, first_line)
    if isinstance(items, _Problem):
        yield place, items
    else:
        yield from ((f"item {number}", item) for number, item in enumerate(items, 1))


def _parsed(document: str, first_line: int) -> _Row:
    try:
        document.encode()
        return f"line {first_line}", json.loads(document)
    except UnicodeEncodeError as error:
        line = first_line + document.count("\n", 0, error.start)
        return f"line {line}", _Problem("it is not UTF-8. Save the file as UTF-8, uncompressed")
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        return f"line {line}", _Problem(f"it is not JSON ({error.msg}: column {error.colno})")
    except (ValueError, RecursionError):
        return f"line {first_line}", _Problem("it has a number or a nesting that is too large")


def _parquet_rows(file: IO[bytes]) -> Iterator[_Row]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ConfigError("Parquet needs pyarrow: pip install 'rollfit[parquet]'.") from None

    number = 0
    try:
        for batch in pyarrow.parquet.ParquetFile(file).iter_batches(_PARQUET_BATCH_ROWS):
            for row in batch.to_pylist():
                number += 1
                yield f"row {number}", row
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        yield f"from row {number + 1} on", _Problem(f"it is not whole Parquet ({error})")
