"""The files that calls name: kept once, never apart from their calls, and removed with the last."""

import asyncio
import contextlib
import dataclasses
import shutil
import sqlite3

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollfit.core.record import Call
from rollfit.store.reader import Reader
from rollfit.store.retention import Retention
from rollfit.store.rows import Codec
from rollfit.store.writer import Writer
from rollfit.training import BatchOptions, samples
from tests.store.damaging import overwrite, roots
from tests.store.test_formats import fixture
from tests.store.test_store import NOW, opened
from tests.support.screens import PAD, growing, name_of, noise, screenshot, write_calls
from tests.support.screens import write_rollout as write

OPTIONS = BatchOptions(max_prompt_tokens=10**5, max_response_tokens=10**5, media="images")
A, B, C, D = map(screenshot, range(4))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "s.db"


def kept(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        return sorted(data for (data,) in db.execute("SELECT data FROM files"))


def step(path, options=OPTIONS):
    with Reader(path) as reader:
        return samples([part.packed for part in reader.packed(1)], options)


def images_by_row(found):
    return [(sample.rollout.rollout_id, sample.row.images) for sample in found]


def test_a_file_is_kept_once_and_goes_with_the_last_rollout_that_names_it(path):
    with opened(path) as tables:
        write(tables, "first", growing([A, B]))
        write(tables, "second", growing([A, C]))
        write_calls(tables, "running", growing([C, D]), started_at=NOW)
        assert kept(path) == sorted([A, B, C, D])
        assert Retention(tables.used_bytes() - 1).prune(tables, NOW).removed == {"finished": 2}
        assert kept(path) == sorted([A, C, D])
        Retention(1).prune(tables, NOW)
        assert kept(path) == sorted([C, D])
        Retention(1).prune(tables, NOW + 10**6)
        assert kept(path) == tables.db.execute("SELECT * FROM file_users").fetchall() == []


def test_a_kill_at_any_point_leaves_no_call_without_its_files(path):
    """A kill leaves the files as they are at that moment, so a copy of them stands for one."""
    copies = []

    def kill(_):
        copies.append(copy := path.with_name(f"killed-{len(copies)}.db"))
        for suffix in ("", "-wal"):
            shutil.copy(f"{path}{suffix}", f"{copy}{suffix}")

    with opened(path) as tables:
        tables.db.execute("PRAGMA cache_size = 1")  # so that unfinished work reaches the log
        write_calls(tables, "earlier", [[]])
        tables.db.set_trace_callback(kill)
        write_calls(tables, "r", [[A], [A, B, C]])
        kill(None)
    counts = set()
    for copy in copies:
        with Reader(copy) as reader:
            names = {image.file for _, call in reader.calls() for image in call.images}
        assert set(map(name_of, kept(copy))) == names
        counts.add(len(names))
    assert counts == {0, 1, 3}


def test_a_call_whose_file_cannot_be_written_is_not_written_either(path):
    with opened(path) as tables, Reader(path) as reader:
        (pages,) = tables.db.execute("PRAGMA page_count").fetchone()
        tables.db.execute(f"PRAGMA max_page_count = {pages + 20}")
        with pytest.raises(sqlite3.OperationalError, match="full"):
            write_calls(tables, "r", [[A], [A, bytes(100_000)]])
        assert [call.id for _, call in reader.calls()] == ["r/0"]
    assert kept(path) == [A]


def test_records_and_the_packed_form_grow_with_the_turns_and_not_their_square(tmp_path):
    def sizes(turns):
        with opened(path := tmp_path / f"{turns}.db") as tables, Reader(path) as reader:
            write(tables, "r", growing([b"%d" % turn for turn in range(turns)]))
            (records,) = tables.db.execute("SELECT sum(length(record)) FROM calls").fetchone()
            (part,) = reader.packed()
            return records, len(msgspec.msgpack.encode(part.packed))

    for few, many in zip(sizes(20), sizes(200), strict=True):
        assert many < 11 * few


@settings(max_examples=40, deadline=None)
@given(st.lists(st.lists(st.sampled_from([A, B, C]), max_size=4), min_size=1, max_size=6))
def test_each_turn_has_its_own_images_in_its_record_and_in_its_row(tmp_path_factory, prompts):
    """The ids of all these turns extend each other, so only their images can part them."""
    with opened(path := tmp_path_factory.mktemp("store") / "s.db") as tables:
        write(tables, "r", prompts)
    wanted = [list(map(name_of, files)) for files in prompts]
    with Reader(path) as reader:
        ((_, whole),) = reader.rollouts()
    assert [[image.file for image in call.images] for call in whole.calls] == wanted
    for found in step(path), samples([whole], OPTIONS):
        turns = [(sample.row, entry.turn) for sample in found for entry in sample.row.entries]
        assert len(turns) == len(prompts)
        for row, turn in turns:
            own = wanted[turn.position]
            assert [image.file for image in row.image_spans][: len(own)] == own


def test_a_replaced_image_starts_a_new_row(path):
    with opened(path) as tables:
        write(tables, "r", [[A], [A, B], [C, B], [C, B, D]])
    found = step(path)
    assert images_by_row(found) == [("r", [noise(0), noise(1)]), ("r", list(map(noise, (2, 1, 3))))]
    assert found.metrics["rollfit/prefix_breaks"] == 1
    for sample in found:
        ids = [*sample.row.prompt, *sample.row.response]
        pads = [image.start + at for image in sample.row.image_spans for at in range(image.tokens)]
        assert pads == [at for at, token in enumerate(ids) if token == PAD]


def test_the_media_of_a_format_2_record_still_part_its_rows(path, monkeypatch):
    """That format has each call's digests in the record itself."""
    encode = Codec.encode
    monkeypatch.setattr(Codec, "encode", lambda codec, call, _: encode(codec, call))
    monkeypatch.setattr("tests.support.screens.Call", lambda images, **fields: Call(**fields))
    with opened(path) as tables:
        write(tables, "r", [[A], [B]])
    assert len(step(path, dataclasses.replace(OPTIONS, media="keep"))) == 2


@pytest.mark.parametrize("format_version", [1, 2])
def test_a_migrated_store_takes_files(tmp_path, format_version):
    path = fixture(tmp_path, format_version)
    with Reader(path) as reader:
        assert reader.file(name_of(A)) is None
        with opened(path) as tables:
            write_calls(tables, "new", [[A]])
        assert reader.file(name_of(A)) == A


def test_a_garbled_file_costs_only_the_turns_that_saw_it(path):
    with opened(path) as tables:
        write(tables, "hurt", growing([A, B, C]))
        write(tables, "whole", growing([A, D]), reward=0)
    overwrite(path, path.read_bytes().index(B[1500:1532]), 1, seed=1)
    with Reader(path) as reader:
        found = samples([part.packed for part in reader.packed(1)], OPTIONS)
        assert "Files lost to damage, such as images: 1, in the rollouts 'hurt'" in " ".join(
            reader.losses.lines()
        )
    assert images_by_row(found) == [("hurt", [noise(0)]), ("whole", [noise(0), noise(3)])]
    assert found.metrics["rollfit/tokens/untrained/image_lost"] == 4


@pytest.mark.parametrize("lost", ["files", "file_users", "sqlite_autoindex_file_users_1"])
def test_a_repair_keeps_the_files_and_who_needs_them(path, lost):
    files = {name: [screenshot(f"{name}{turn}") for turn in range(40)] for name in ("old", "new")}
    with opened(path) as tables:
        write(tables, "old", growing(files["old"]))
        write_calls(tables, "new", growing(files["new"]), started_at=NOW)
    overwrite(path, roots(path)[lost], 1024, seed=1)

    async def repair():
        with contextlib.closing(Writer(path)) as writer:
            await writer.repair(0)

    asyncio.run(repair())
    assert path.with_name("s.db-damaged").exists()
    assert kept(path) == sorted(files["old"] + files["new"])
    with opened(path) as tables:
        Retention(1).prune(tables, NOW)
    assert kept(path) == sorted(files["new"])
