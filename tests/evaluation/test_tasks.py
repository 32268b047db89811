"""Files of tasks, as people save them."""

import gzip
import json
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollfit.core.errors import ConfigError
from rollfit.evaluation.tasks import read_tasks

TASKS = [
    {"id": 1, "prompt": [{"role": "user", "content": "Zürich\u2028or 東京?"}], "answer": "007"},
    {"id": 2, "prompt": [], "answer": None},
]
LINES = "".join(json.dumps(task, ensure_ascii=False) + "\n" for task in TASKS)


def parquet(tasks):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(tasks), sink, row_group_size=1)
    return sink.getvalue().to_pybytes()


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "tasks.json"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        with read_tasks(path) as tasks:
            return list(tasks)

    return read


FORMS = {
    "no last line end": LINES.rstrip(),
    "CRLF": LINES.replace("\n", "\r\n"),
    "blank lines": "\n" + LINES.replace("\n", "\n \t\n"),
    "BOM": LINES.encode("utf-8-sig"),
    "PowerShell's UTF-16": LINES.encode("utf-16"),
    "array": json.dumps(TASKS),
    "indented array": "\n " + json.dumps(TASKS, indent=2),
    "Parquet": parquet(TASKS),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_tasks(read, form):
    tasks = read(FORMS[form])
    assert [(task.id, task.columns) for task in tasks] == [("1", TASKS[0]), ("2", TASKS[1])]
    assert tasks == read(LINES), "with the same groups"


def test_tasks_may_come_from_a_pipe():
    reading, writing = os.pipe()
    with open(writing, "w") as pipe:
        pipe.write(LINES)
    with open(reading), read_tasks(Path(f"/dev/fd/{reading}")) as tasks:
        assert [task.columns for task in tasks] == TASKS


def test_a_repeated_task_is_another_group_of_the_same_task(read):
    first, other, again = read('{"q": 1}\n{"q": 2}\n{"q": 1}\n')
    assert first.id == again.id != other.id
    assert len({first.group, other.group, again.group}) == 3


BAD = {
    "cut off": (LINES + '\n{"id": 3, "pro', "line 4: it is not JSON (Unterminated string"),
    "two problems": ('"a"\n{}\n[1]\n', "line 1: it is not a JSON object.\n  line 3: it is not a"),
    "Latin-1": ('{}\n{"q": "é"}\n'.encode("latin-1"), "line 2: it is not UTF-8"),
    "gzip": (gzip.compress(LINES.encode(), mtime=1), "line 1: it is not UTF-8"),
    "one id twice": (LINES + '{"id": "1"}', "line 3: its id '1' is also that of line 1"),
    "broken array": ('\n[\n{"q": 1},\n{"q": 2}\n{"q": 3}]', "line 5: it is not JSON"),
    "array of texts": ('[{}, "a"]', "item 2: it is not a JSON object"),
    "deep nesting": ("{}\n" + '{"a":' * 100_000, "line 2: it has a number or a nesting"),
    "half a Parquet file": (parquet(TASKS)[:100], "it is not whole Parquet"),
    "one id twice in Parquet": (parquet([*TASKS, TASKS[0] | {"answer": ""}]), "row 3: its id"),
    "CSV": ("id,q\n" * 50, "line 10: it is not JSON (Expecting value: column 1).\n  The rest"),
    "empty": ("\n", "has no task"),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_file_is_refused_with_its_line(read, kind):
    content, message = BAD[kind]
    with pytest.raises(ConfigError) as refusal:
        read(content)
    assert message in str(refusal.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"none \(No such file"), read_tasks(tmp_path / "none"):
        pass
