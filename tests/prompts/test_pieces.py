from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from rollfit.core.errors import UncountableError
from rollfit.prompts import tokenizers as libraries
from rollfit.prompts.pieces import GENERATION, PieceCounter, choose_boundary
from rollfit.prompts.tokenizers import choose_library
from tests.support.processes import of_own_threads


class Characters:
    """An engine with one token for each character, which remembers what it was asked."""

    def __init__(self):
        self.asked = []

    def __call__(self, texts):
        self.asked += texts
        return list(map(len, texts))


def small_tokenizer(*added, prefix=None):
    from transformers import PreTrainedTokenizerFast

    vocabulary = {character: n for n, character in enumerate("?▁ab<>s ")}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="?"))
    if prefix == "metaspace":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    elif prefix == "prepend":
        backend.normalizer = normalizers.Prepend("▁")
    backend.add_tokens(list(added))
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def test_a_turn_tokenises_only_what_it_adds():
    engine = Characters()
    pieces = PieceCounter(engine, "|")
    assert pieces.count("head|task|") == 10
    engine.asked.clear()
    assert pieces.count("head|task|call|result|") == 22
    assert engine.asked == ["|call", "|result"]


def test_a_bare_text_and_a_piece_are_not_confused():
    pieces = PieceCounter(Characters(), "|")
    assert [pieces.count_whole("abc"), pieces.count("|abc"), pieces.count_whole("abc")] == [3, 4, 3]


def test_texts_with_the_same_bytes_in_memory_are_not_confused():
    pieces = PieceCounter(Characters(), None)
    assert [pieces.count_whole("\x01\x01" * 9), pieces.count_whole("\u0101" * 9)] == [18, 9]


def test_a_thousand_long_rollouts_stay_remembered():
    engine = Characters()
    pieces = PieceCounter(engine, "|")
    prompts = ["".join(f"|{rollout}.{n}" for n in range(300)) for rollout in range(1000)]
    for prompt in prompts:
        pieces.count(prompt)
    assert GENERATION > len(engine.asked) > 300_000
    engine.asked.clear()
    assert all(pieces.count(prompt) == len(prompt) for prompt in prompts)
    assert engine.asked == []


def test_what_is_in_use_is_kept_and_the_rest_forgotten():
    engine = Characters()
    pieces = PieceCounter(engine, None, generation=10)
    for number in range(100):
        pieces.count_whole("in use")
        pieces.count_whole(str(number))
    pieces.count_whole("75")
    assert (engine.asked.count("in use"), engine.asked.count("75")) == (1, 2)


def test_threads_get_right_counts_while_generations_turn_over():
    pieces = PieceCounter(Characters(), "|", generation=7)
    prompts = ["|".join("x" * (n * k % 41) for k in range(50)) for n in range(2000)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(pieces.count, prompts)) == list(map(len, prompts))


@pytest.mark.parametrize(
    ("added", "prefix", "safe"),
    [
        ([AddedToken("<s>", normalized=False)], None, True),
        ([AddedToken("<s>", normalized=False)], "metaspace", True),
        ([AddedToken("<s>", normalized=False)], "prepend", True),
        ([AddedToken("<s>", normalized=False, rstrip=True)], "metaspace", True),
        ([AddedToken("<s>", normalized=False, lstrip=True)], None, False),
        ([AddedToken("<s>", normalized=False, single_word=True)], None, False),
        ([AddedToken("<s>", normalized=True)], "prepend", False),
        ([AddedToken("<s>"), AddedToken("bab<")], None, False),
        ([AddedToken("<s>"), AddedToken("bab<s>b")], None, False),
    ],
)
def test_prompts_are_cut_only_where_that_is_exact(added, prefix, safe):
    tokenizer = small_tokenizer(*added, prefix=prefix)
    engine = choose_library(tokenizer).count_each
    boundary = choose_boundary(tokenizer, engine, ["<s>a<s>b"])
    assert boundary == ("<s>" if safe else None)
    pieces = PieceCounter(engine, boundary)

    @given(st.lists(st.sampled_from(["<s>", " ", "a", "bab", "b", "<"])).map("".join))
    def check(text):
        assert pieces.count(text) == len(tokenizer.encode(text))

    check()


def test_the_boundary_is_a_token_that_tool_loops_repeat_too():
    tokenizer = small_tokenizer("<a>", "<b>")
    samples = ["<a><b><a><b><a><a>", "<a><b><b>"]
    assert choose_boundary(tokenizer, choose_library(tokenizer)[1], samples) == "<b>"


def test_an_engine_that_disagrees_with_transformers_is_not_used(monkeypatch):
    other = small_tokenizer("<a>", prefix="prepend").backend_tokenizer

    class Wrong:
        from_json_str = staticmethod(lambda _: other)

    monkeypatch.setattr(libraries.fastokens, "Tokenizer", Wrong)
    name, engine, _ = choose_library(small_tokenizer("<a>"))
    assert (name, engine(["ab", ""])) == ("tokenizers", [2, 0])


def test_a_tokenizer_that_changes_text_in_python_is_used_as_it_is():
    tokenizer = small_tokenizer("<a>")
    encode = tokenizer.encode
    tokenizer.encode = lambda text, **options: encode(text.replace(" ", ""), **options)
    name, engine, _ = choose_library(tokenizer)
    assert (name, engine(["a b"])) == ("transformers", [2])


AWKWARD = st.sampled_from(["<|im_start|>", "<|im_end|>", "<|im_", " ", "  ", "\n", "42", "\x04"])


@given(st.lists(AWKWARD | st.text(max_size=12)).map("".join))
def test_the_fast_path_counts_as_transformers_does(counter, reference, text):
    assert (counter.library, counter.boundary) == ("fastokens", "<|im_start|>")
    expected = len(reference.encode(text))
    assert counter.count_prompt(text, {}) == counter.count_text(text) == expected


def test_a_long_text_starts_no_threads_that_would_each_fill_a_cache(counter):
    assert counter.count_text("Many words here. " * 50_000) > 150_000
    names = of_own_threads("comm")
    assert names
    assert not [name for name in names if name.startswith("fastokens")]


def test_a_lower_bound_is_one_however_the_slices_fall():
    def dearer_in_slices(texts):
        return [len(text) + 16 for text in texts]

    count = PieceCounter(dearer_in_slices, None).count("a" * 100_000, window=12_000)
    assert 8 * 12_000 < count.at_least <= 100_000


def test_a_word_too_long_to_tokenise_is_left_to_the_server_if_it_may_fit():
    pieces = PieceCounter(lambda texts: [len(text) // 64 for text in texts], None)
    with pytest.raises(UncountableError, match="too long to tokenise"):
        pieces.count(" " * 2_000_000, window=100_000)
    assert pieces.count(" " * 2_000_000, window=10_000).at_least > 10_000
    assert pieces.count("a " * 1_000_000, window=10_000) == 2_000_000 // 64
