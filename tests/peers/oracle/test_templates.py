"""Every template in the trl wheel, against official vLLM 0.36."""

import pytest

from tests.peers.oracle.compare import compare, compare_prompts
from tests.peers.oracle.corpus import MIRRORS, SHAPES
from tests.peers.oracle.official import trl_templates


@pytest.fixture
def server(marked_server):
    return marked_server


def test_there_are_108_templates_and_at_least_25_shapes():
    assert len(trl_templates()) == 108
    assert len(SHAPES) >= 25


@pytest.mark.parametrize("name", trl_templates())
def test_counts_are_exact(server, marked, tallies, name):
    # /tokenize differs before the template is applied, so the mirrors and a few families show it.
    tokenize = name in ("qwen3", "qwen3_5_think", "llama3_1", "glm4moe", "gptoss", "cohere2")
    template = trl_templates()[name]
    assert compare(server, marked, tallies["0.36, trl"], template, tokenize=tokenize) >= 10


@pytest.mark.parametrize("content_format", MIRRORS)
def test_templates_are_given_the_same_values(server, marked, tallies, content_format):
    # transformers leaves a final message open only if the template's text has the word "content".
    template = "{# content #}" + MIRRORS[content_format]
    assert compare(server, marked, tallies["0.36, mirrors"], template) == len(SHAPES)


def test_completions_get_bos(server, marked):
    assert server.count({"prompt": "a"}, "completions") == 2
    compare_prompts(server, marked)
