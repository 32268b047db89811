"""Real tokenizers and server flags, against official vLLM 0.36."""

import functools
import json

import pytest

from tests.peers.oracle.compare import compare, compare_prompts
from tests.peers.oracle.corpus import MIRROR
from tests.peers.oracle.official import Renderer, trl_templates
from tests.support.servers import MODEL

DEFAULT_KWARGS = {"enable_thinking": False, "reasoning_effort": "high"}


@pytest.mark.parametrize(
    "model", [MODEL, "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.3-2b-instruct"]
)
def test_a_model_with_its_own_tokenizer_and_template(model, tallies):
    with Renderer("0.36", model) as server:
        assert compare(server, model, tallies["0.36, own tokenizers"]) >= 30
        compare_prompts(server, model)


def test_the_servers_default_kwargs_and_content_format(marked, tallies):
    flags = ["--default-chat-template-kwargs", json.dumps(DEFAULT_KWARGS)]
    with Renderer("0.36", marked, *flags, "--chat-template-content-format", "openai") as server:
        check = functools.partial(compare, server, marked, tallies["0.36, server flags"])
        for template in (MIRROR, trl_templates()["qwen3_5_think"]):
            assert check(template, template_kwargs=DEFAULT_KWARGS, content_format="openai") >= 20
