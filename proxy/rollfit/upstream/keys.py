"""The keys that go upstream with a request, and must not come back in an error."""

from collections.abc import Mapping

from rollfit.core.wire import dumps

_KEY_HEADERS = ("authorization", "x-api-key")
_SHORTEST_KEY = 6  # below this it is a stand-in such as EMPTY, and may well be a word


def key_headers(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: headers[name] for name in _KEY_HEADERS if name in headers}


def without_keys(data: bytes, headers: Mapping[str, str]) -> bytes:
    """Some servers quote the key that they refuse."""
    for value in key_headers(headers).values():
        key = value.rpartition(" ")[2]
        if len(key) >= _SHORTEST_KEY:
            as_in_json = dumps(key)[1:-1]
            data = data.replace(key.encode("latin-1"), b"[key]")
            data = data.replace(as_in_json, b"[key]")
    return data
