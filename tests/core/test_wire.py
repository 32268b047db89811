import contextlib
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollfit.core import request
from rollfit.core.address import base_url
from rollfit.core.errors import HttpError
from rollfit.core.reply import gather
from rollfit.core.wire import SseParser, dumps, loads, sse_event
from rollfit.engines.vllm import replies
from rollfit.engines.vllm.requests import lacks_token_ids

pieces = st.sampled_from([b"data:", b"data: ", b"\n", b"\r", b"\r\n", b": hi", b"event: x", b" "])
streams = st.lists(pieces | st.binary(max_size=4), max_size=40).map(b"".join)


def parsed(data, cuts):
    edges = [0, *sorted(min(cut, len(data)) for cut in cuts), len(data)]
    parser = SseParser()
    return [event for a, b in itertools.pairwise(edges) for event in parser.feed(data[a:b])]


@given(streams)
def test_any_split_of_a_stream_gives_the_same_events(data):
    whole = parsed(data, [])
    assert parsed(data, range(len(data))) == whole
    assert all(parsed(data, [cut, cut]) == whole for cut in range(len(data)))


@given(
    st.lists(st.text() | st.just("a\u2028b\x85c\x0b")),
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    st.lists(st.integers(0, 200)),
)
def test_events_survive_any_line_end_and_comments(texts, line_end, cuts):
    payloads = [json.dumps([text], ensure_ascii=False, indent=1).encode() for text in texts]
    data = b"".join(b": keep-alive\n\n" + sse_event(payload, "name") for payload in payloads)
    assert parsed(data.replace(b"\n", line_end), cuts) == payloads


@given(st.binary() | st.text('{}[]":,01eN-\\ud8').map(str.encode))
def test_readers_raise_only_their_own_error(data):
    with contextlib.suppress(HttpError):
        assert isinstance(request.read(data)[0], dict)
    with contextlib.suppress(ValueError):
        assert isinstance(json.loads(replies.decode(data).data), dict)


@pytest.mark.parametrize(("depth", "accepted"), [(128, True), (129, False), (100_000, False)])
def test_nesting_has_a_limit(depth, accepted):
    data = b'{"a":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"
    with contextlib.nullcontext() if accepted else pytest.raises(HttpError, match="nested"):
        assert request.read(data)


def test_what_only_python_writes_is_read_and_written_as_valid_json():
    assert dumps(loads(b'{"a": NaN, "b": "\\udc80"}')) == b'{"a": null, "b": "\\udc80"}'
    assert request.read(b'\xef\xbb\xbf{"a": 1}')[0] == {"a": 1}


@pytest.mark.parametrize("url", ["http://h:1", "http://h:1/", "http://h:1/v1/", " h:1", "h:1/v1"])
def test_an_upstream_may_be_written_in_any_usual_way(url):
    assert base_url(url) == "http://h:1"


def test_only_old_releases_lack_token_ids():
    versions = ["0.8.5", "0.10.1.1", "0.10.2", "0.32.0+cpu", "0.1.dev9+gabc", "dev", None]
    assert [version for version in versions if lacks_token_ids(version)] == versions[:2]


@pytest.mark.parametrize("elsewhere", [{}, {"kv_transfer_params": {"prompt_token_ids": [7]}}])
@pytest.mark.parametrize("ids", [list(range(2000)), [[1], [2]], ["a]"], None])
def test_a_long_replys_prompt_ids_are_its_own(ids, elsewhere):
    text = '"prompt_token_ids":[9]' * 300
    reply = {"choices": [{"message": {"content": text}}], "prompt_token_ids": ids, **elsewhere}
    taken = gather([replies.decode(dumps(reply))])
    assert taken.prompt_ids == (dumps(ids) if ids and len(ids) > 2 else None)
    assert taken.generations[0].joined("text") == text
