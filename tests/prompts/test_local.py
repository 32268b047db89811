import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollfit.core.errors import UncountableError
from rollfit.engines.vllm.counting import probable_cause, tokenize_body
from rollfit.engines.vllm.rendering import load_counter
from tests.peers.oracle.corpus import CODE, READ, SHAPES, TASK, chat, parts, user
from tests.support.servers import MODEL, ROOT, fetch

BOS = {"SpecialToken": {"id": "<|im_start|>", "type_id": 0}}
TEXT = {"Sequence": {"id": "A", "type_id": 0}}
ADDS_BOS = {
    "type": "TemplateProcessing",
    "single": [BOS, TEXT],
    "pair": [BOS, TEXT, {"Sequence": {"id": "B", "type_id": 0}}],
    "special_tokens": {
        "<|im_start|>": {"id": "<|im_start|>", "ids": [1], "tokens": ["<|im_start|>"]}
    },
}


def test_counts_equal_the_usage_of_a_vllm_that_generates(vllm_url):
    counter = load_counter(MODEL, server_version=fetch(f"{vllm_url}/version")["version"])
    for shape in ("long arguments", "text parts", "thinking and refusals", "developer later"):
        body = {**SHAPES[shape], "model": MODEL, "max_tokens": 1}
        usage = fetch(f"{vllm_url}/v1/chat/completions", body, timeout=300)["usage"]
        assert counter.count_chat(body) == usage["prompt_tokens"], shape
    body = {"model": MODEL, "prompt": f"a  42<|im_start|>{CODE}", "max_tokens": 1}
    usage = fetch(f"{vllm_url}/v1/completions", body, timeout=300)["usage"]
    assert counter.count_prompt(body["prompt"], body) == usage["prompt_tokens"]


def test_bos_is_counted_once_on_both_endpoints(model_folder):
    counter = load_counter(
        model_folder(tokenizer={"post_processor": ADDS_BOS}),
        chat_template="{{ bos_token }}{{ messages[0].content }}",
    )
    assert counter.count_text("a\nb") == 3
    assert counter.count_chat(chat(user(parts("a", "b")))) == 4
    assert counter.count_chat(chat(user("a\nb"), add_special_tokens=True)) == 5
    assert counter.count_prompt("a\nb", {}) == 4
    assert counter.count_prompt("a\nb", {"add_special_tokens": False}) == 3


def test_a_request_with_tools_gets_the_tool_use_template(model_folder):
    templates = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "a b"}]
    counter = load_counter(model_folder(tokenizer_config={"chat_template": templates}))
    assert [counter.count_chat(chat(TASK)), counter.count_chat(chat(TASK, tools=[READ]))] == [1, 2]


def test_padding_and_truncation_saved_with_a_tokenizer_are_ignored(model_folder):
    cut = {"max_length": 4, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    pad = {"strategy": {"Fixed": 4}, "direction": "Right", "pad_id": 0, "pad_type_id": 0}
    saved = {"truncation": cut, "padding": {**pad, "pad_token": "<|endoftext|>"}}
    counter = load_counter(model_folder(tokenizer=saved), server_version="0.12.0")
    assert [counter.count_text("a"), counter.count_text("a" + " a" * 99)] == [1, 100]


def test_the_placeholders_ids(counter, reference):
    assert counter.eos_id == reference.eos_token_id
    assert reference.decode([counter.filler_id]) == "a"


def test_a_lone_surrogate_counts_as_a_question_mark_in_a_bare_text(counter):
    assert counter.count_text("a \ud800 b") == counter.count_text("a ? b") == 3
    with pytest.raises(UncountableError):
        counter.count_prompt("a \ud800 b", {})


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (chat(user([{"type": "image_url", "image_url": {"url": "data:,"}}])), "not text"),
        (chat(user([{"image_url": "data:,"}])), "not text"),
        (chat(TASK, chat_template="{{ 1 }}"), "its own chat template"),
        (chat(TASK, chat_template_kwargs={"chat_template": "{{ 1 }}"}), "its own chat template"),
        (chat(TASK, continue_final_message=True), "add_generation_prompt"),
        (chat(TASK, add_generation_prompt="no"), "true or false"),
        (chat(user("\ud800")), "malformed"),
        (chat(), "at least one message"),
        ({}, "malformed"),
    ],
)
def test_what_cannot_be_counted_says_why(counter, body, cause):
    with pytest.raises(UncountableError, match=cause):
        counter.count_chat(body)


def test_a_templates_refusal_does_not_quote_the_request():
    counter = load_counter(MODEL, chat_template="{{ raise_exception(messages[0].content) }}")
    with pytest.raises(UncountableError, match=r"^the chat template refuses this conversation$"):
        counter.count_chat(chat(user("canary")))


JUNK = st.recursive(
    st.sampled_from([None, True, 0, 1.5, "", "text", "assistant", "\ud800", "canary"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["role", "type", "text", "content"]), inner, max_size=3)
    ),
    max_leaves=4,
)


def slots(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from slots(value[key])


@settings(max_examples=2000)
@given(shape=st.sampled_from(list(SHAPES)), place=st.integers(0, 999), junk=JUNK)
def test_junk_anywhere_is_counted_or_uncountable_and_left_as_it_was(counter, shape, place, junk):
    body = copy.deepcopy(SHAPES[shape])
    places = list(slots(body))
    owner, key = places[place % len(places)]
    owner[key] = junk
    before = copy.deepcopy(body)
    try:
        assert counter.count_chat(body) >= 0
    except UncountableError as error:
        assert "canary" not in str(error)
    assert tokenize_body(body, "chat", None).keys() <= {*body, "chat_template_kwargs"}
    assert "canary" not in probable_cause(body, 10, 20)
    assert body == before


@pytest.mark.parametrize(
    ("changes", "files"),
    [
        ({"config": {"architectures": ["GptOssForCausalLM"]}}, []),
        ({"tokenizer_config": {"chat_template": None}}, []),
        ({}, ["tekken.json", "consolidated.safetensors"]),
    ],
)
def test_without_a_jinja_template_only_prompts_are_counted(model_folder, changes, files):
    folder = model_folder(**changes)
    for name in files:
        Path(folder, name).touch()
    counter = load_counter(folder)
    assert counter.count_prompt("a b", {}) == 2
    with pytest.raises(UncountableError, match="Jinja"):
        counter.count_chat(chat(TASK))


def test_what_cannot_be_loaded_says_why_in_one_line(model_folder, tmp_path):
    with pytest.raises(UncountableError, match="not a folder on this machine"):
        load_counter(str(tmp_path / "only-on-the-server"))
    with pytest.raises(UncountableError, match=r"not valid Jinja \(line 2"):
        load_counter(MODEL, chat_template="\n{% for %}")
    folder = model_folder()
    Path(folder, "tokenizer.json").write_text("{")
    with pytest.raises(UncountableError, match=r"\A[^\n]* cannot be loaded: [^\n]*\Z"):
        load_counter(folder)
    Path(folder, "tokenizer.json").unlink()
    with pytest.raises(UncountableError, match="no vocabulary"):
        load_counter(folder)


@pytest.mark.slow
@pytest.mark.parametrize("trusted", [False, True])
def test_remote_code_runs_only_if_trusted_and_loading_is_quiet(model_folder, tmp_path, trusted):
    own_class = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    folder = model_folder(tokenizer_config=own_class, config={"model_type": "own"})
    code = "from transformers import PreTrainedTokenizerFast\nprint('ran')\n"
    Path(folder, "own.py").write_text(code + "class Own(PreTrainedTokenizerFast): pass")
    script = f"""
import sys
from rollfit.engines.vllm.rendering import UncountableError, load_counter
assert "transformers" not in sys.modules
try:
    print(load_counter({folder!r}, trust_remote_code={trusted}).count_text("a b"))
except UncountableError as error:
    print("--trust-remote-code" in str(error))
"""
    env = {name: value for name, value in os.environ.items() if "TRANSFORMERS" not in name}
    env |= {"PYTHONPATH": str(ROOT / "proxy"), "HF_MODULES_CACHE": str(tmp_path / "modules")}
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, input="y\n", env=env, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("ran\n2\n" if trusted else "True\n", "")
