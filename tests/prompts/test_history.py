"""The digests by which a request is known to go on from a reply."""

import msgspec

from rollfit.episode.history import said


def test_arguments_that_are_no_json_are_compared_as_written(monkeypatch):
    def refuse(text):
        raise msgspec.MsgspecError  # before msgspec 0.21, a DecodeError was no ValueError

    monkeypatch.setattr("rollfit.episode.history._decode", refuse)
    first, same, other = (said("", "", [("c", "read", text)]) for text in ("{a", "{a", "{b"))
    assert first == same != other
