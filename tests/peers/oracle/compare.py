"""Compare rollfit with a running official vLLM 0.36."""

import copy

from rollfit.engines.vllm.counting import tokenize_body
from rollfit.engines.vllm.rendering import load_counter
from tests.peers.oracle.corpus import CODE, SHAPES
from tests.peers.oracle.naive import naive_count, reference_tokenizer
from tests.support.later_turns import as_later_turn

VERSION = "0.36.0"
PROMPTS = ["Once upon a time", "  a  42\n", f"<|im_start|>user\n{CODE}<|im_end|>\n<|im_start|>"]


def compare(server, tokenizer, tally, template=None, *, tokenize=True, **options):
    """Check every shape that the server accepts, and return how many that is."""
    counter = load_counter(tokenizer, chat_template=template, server_version=VERSION, **options)
    assert counter.library == "fastokens"
    reference, accepted = reference_tokenizer(tokenizer), 0
    for shape, original in SHAPES.items():
        body = copy.deepcopy(original)
        request = {**body, "chat_template": template}
        if (ids := server.ids(request)) is None:
            tally["refused by vLLM"] += 1
            continue
        if counter.count_chat(body) != len(ids):  # some templates print the date: past midnight?
            ids = server.ids(request)
        # Equal lengths could be luck, so the texts must be equal too.
        special = body.get("add_special_tokens", False)
        ours = reference.encode(counter.render(body), add_special_tokens=special)
        assert reference.decode(ours) == reference.decode(ids), shape
        assert counter.count_chat(body) == len(ids), shape
        assert counter.render(as_later_turn(body, counter)) == counter.render(body), shape
        if tokenize:
            assert server.tokenize(tokenize_body(request, "chat", VERSION)) == len(ids), shape
        assert body == original
        accepted += 1
        naive = naive_count(tokenizer, body, template)
        tally["accepted, and exact in rollfit"] += 1
        tally[{None: "naive raises", len(ids): "naive exact"}.get(naive, "naive wrong")] += 1
    return accepted


def compare_prompts(server, tokenizer):
    counter = load_counter(tokenizer, server_version=VERSION)
    for prompt in PROMPTS:
        for fields in ({}, {"add_special_tokens": False}):
            body = {"prompt": prompt, **fields}
            expected = len(server.ids(body, "completions"))
            assert counter.count_prompt(prompt, body) == expected
            assert server.tokenize(tokenize_body(body, "completions", VERSION)) == expected
