"""What a prompt changed, and ids as text."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from rollfit.core.packed import pack_ids
from rollfit.review.display import words
from rollfit.review.reading.changes import changes
from rollfit.review.reading.detokenizing import Detokenizer, Detokenizers
from tests.review.stored import ids
from tests.support.servers import MODEL


def changed(earlier, now, *starts, **options):
    found = changes(pack_ids(earlier), pack_ids(now), starts, **options)
    return [(kind, np.frombuffer(packed, "<i4").tolist()) for kind, packed in found]


def test_a_cut_is_found_between_what_was_kept_though_every_message_starts_alike():
    task, first, second, third, new = ([1, 2, *range(n, n + 300)] for n in range(10, 5000, 1000))
    found = changed(task + first + second + third, [*task, 7, *third, *new])
    assert found == [
        ("kept", task),
        ("removed", first + second),
        ("added", [7]),
        ("kept", third),
        ("added", new),
    ]


# 256 and 65,536 have the bytes of 1, shifted.
_STRETCHES = st.lists(
    st.tuples(st.sampled_from([0, 1, 256, 65536]), st.integers(1, 600)), max_size=8
)


@given(_STRETCHES, _STRETCHES, st.sets(st.sampled_from([1, 256])), st.booleans())
def test_the_changes_add_up_to_both_prompts(one, other, starts, has_reply):
    earlier, now = ([id for id, times in each for _ in range(times)] for each in (one, other))
    found = changed(earlier, now, *starts, has_reply=has_reply)
    assert [id for kind, part in found if kind != "added" for id in part] == earlier
    assert [id for kind, part in found if kind != "removed" for id in part] == now


def test_the_tokens_that_begin_a_message_are_known_by_their_names():
    starts = "<|im_start|> <|start_header_id|> <start_of_turn> <|start|> <|user|> <｜User｜> [INST]"
    others = "<|im_end|> <|end_header_id|> <think> <tool_call> <|vision_start|> </s> [/INST]"
    names = dict(enumerate(f"{starts} {others}".split()))
    assert Detokenizer(str, 99, names).message_starts == set(range(len(starts.split())))


def test_pieces_keep_characters_whole_and_unknown_ids_show_their_number():
    detokenizer = Detokenizers().load(MODEL)
    text = "漢字 👩‍👩‍👧 naïve<|im_end|>"
    pieces = list(detokenizer.pieces(ids(text)))
    assert "".join(piece.text for piece in pieces) == text
    assert 1 < len(pieces) < len(ids(text)) == pieces[-1].stop
    assert detokenizer.text([*ids("a"), 10**6, -1, *ids("b")]) == "a<id 1000000><id -1>b"


def test_a_tokenizer_that_drops_a_first_space_keeps_the_others(tmp_path):
    spaced = Tokenizer(models.WordLevel({"▁a": 0, "▁b": 1, "c": 2}, "c"))
    spaced.decoder = decoders.Metaspace()
    spaced.save(str(tmp_path / "tokenizer.json"))
    pieces = Detokenizers().load(str(tmp_path)).pieces([0, 1, 2, 0])
    assert [piece.text for piece in pieces] == ["a", " b", "c", " a"]


@pytest.mark.slow
def test_a_repositorys_code_runs_only_for_the_tokenizer_that_the_user_named_and_trusts(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, ran = tmp_path / "custom", tmp_path / "ran"
    folder.mkdir()
    (folder / "own.py").write_text(f"open({str(ran)!r}, 'w')")
    config = '{"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", null]}}'
    (folder / "tokenizer_config.json").write_text(config)
    for untrusting in Detokenizers(), Detokenizers(trust_remote_code=True):
        assert "--trust-remote-code" in untrusting.load(str(folder))
    assert not ran.exists()


@pytest.mark.slow
def test_a_model_with_no_tokenizer_json_is_loaded_by_transformers(tmp_path):
    for name in ("vocab.json", "merges.txt", "tokenizer_config.json"):
        shutil.copy(Path(hf_hub_download(MODEL, name)), tmp_path)
    text = "Well , it is here .<|im_end|>"
    assert Detokenizers().load(str(tmp_path)).text(ids(text)) == text


def test_no_number_is_rounded_into_a_perfect_one():
    assert [words.share(each) for each in (0, 1e-9, 0.25, 1 - 1e-9, 1)] == [
        "0%",
        "0.1%",
        "25%",
        "99.9%",
        "100%",
    ]
    assert [words.close(each) for each in (1.0, 0.99999999, None)] == ["1", "≈ 1", "none"]
