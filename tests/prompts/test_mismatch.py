import pytest

from rollfit.engines.vllm.counting import probable_cause
from tests.peers.oracle.corpus import SHAPES


@pytest.mark.parametrize(
    ("body", "theirs", "advice"),
    [
        ({"prompt": "a"}, 501, "--tokenizer"),
        (SHAPES["one question"], 504, "--chat-template-kwargs"),
        (SHAPES["one question"], 530, "--chat-template the file"),
        (SHAPES["text parts"], 498, "--chat-template-content-format"),
        (SHAPES["tools offered"], 700, "prints tools"),
        (SHAPES["tool choice none"], 300, "--exclude-tools-when-tool-choice-none"),
    ],
)
def test_the_cause_follows_the_request_and_the_size_of_the_gap(body, theirs, advice):
    assert advice in probable_cause(body, 500, theirs)
