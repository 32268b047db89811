"""Every template in the trl wheel, against SGLang's own rendering code."""

import copy
import functools
import json
import shutil
from importlib.metadata import version

import pytest
from huggingface_hub import hf_hub_download

from rollfit.core.errors import UncountableError
from rollfit.core.request import ModelRequest
from rollfit.engines.sglang import rendering
from rollfit.engines.sglang.discovery import ServerInfo
from rollfit.engines.sglang.engine import Sglang
from rollfit.prompts import local
from rollfit.prompts.local import PromptOptions
from tests.peers.oracle import marked_tokenizer
from tests.peers.oracle.corpus import CODE
from tests.peers.oracle.official import trl_templates
from tests.peers.sglang.official import Official
from tests.peers.sglang.shapes import FOR_THE_SERVER, MIRRORS, SHAPES
from tests.support.later_turns import as_later_turn
from tests.support.servers import MODEL

TEMPLATES = trl_templates("sglang")
VERSION = version("sglang")


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    return marked_tokenizer.write(tmp_path_factory.mktemp("tokenizer"), TEMPLATES)


@pytest.fixture(scope="module")
def official(marked):
    with pytest.MonkeyPatch.context() as patch:
        for module, name in [(rendering, "load_as_served"), (local, "choose_library")]:
            patch.setattr(module, name, functools.cache(getattr(module, name)))
        yield Official(marked)


def counter_for(marked, template, **info):
    """As if the model's own files held this template."""
    loaded = rendering.load_as_served(marked, trust_remote_code=False)
    loaded.chat_template = template
    return Sglang(VERSION, ServerInfo(VERSION, **info)).load_counter(marked, PromptOptions())


def compare(official, counter):
    """Check every shape that SGLang accepts, and return how many rollfit counted itself."""
    counted = 0
    for shape, original in SHAPES.items():
        body = copy.deepcopy(original)
        if (ids := official.ids(body)) is None:
            continue
        if shape in FOR_THE_SERVER:
            with pytest.raises(UncountableError):
                counter.count_chat(body)
            continue
        if counter.count_chat(body) != len(ids):  # some templates print the date: past midnight?
            ids = official.ids(body)
        assert counter.render(as_later_turn(body, counter)) == counter.render(body), shape
        # Equal lengths could be luck, so the texts must be equal too.
        ours = official.tokenizer.encode(counter.render(body), add_special_tokens=False)
        assert official.tokenizer.decode(ours) == official.tokenizer.decode(ids), shape
        assert counter.count_chat(body) == len(ids), shape
        assert body == original
        counted += 1
    return counted


def test_there_are_108_templates():
    assert len(TEMPLATES) == 108


@pytest.mark.parametrize("name", TEMPLATES)
def test_counts_are_exact(official, marked, tally, name):
    official.start(TEMPLATES[name])
    counted = compare(official, counter_for(marked, TEMPLATES[name]))
    assert counted >= 10
    tally["conversations on trl's templates that SGLang accepts and rollfit counts"] += counted


@pytest.mark.parametrize("name", MIRRORS)
def test_templates_are_given_the_same_values(official, marked, name):
    official.start(MIRRORS[name])
    assert compare(official, counter_for(marked, MIRRORS[name])) >= 35


def test_the_servers_own_template_and_kwargs_need_no_flag(official, marked, tmp_path):
    template = "\n" + MIRRORS["string"] + "\\n\n\n"
    kwargs = {"enable_thinking": False, "reasoning_effort": "medium"}
    official.start(template, as_file=True, default_chat_template_kwargs=kwargs)
    file = tmp_path / "template.jinja"
    file.write_text(template)
    info = {"chat_template": str(file), "template_kwargs": json.dumps(kwargs).encode()}
    assert compare(official, counter_for(marked, "unused", **info)) >= 35


def test_tokenize_is_asked_what_the_chat_would_be(official):
    official.start(MIRRORS["string"])
    for shape, body in SHAPES.items():
        if ids := official.ids(body):
            post = Sglang().encode_count(ModelRequest("chat", body), {})
            assert official.tokenize(json.loads(post.data)) == ids, shape


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tokenizer_class": "Qwen2Tokenizer"},
        {"tokenizer_class": "LlamaTokenizerFast"},
        {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": False, "add_eos_token": True},
    ],
    ids=str,
)
def test_the_tokenizer_is_loaded_as_sglang_loads_it(tmp_path, settings):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(MODEL, name), tmp_path)
    file = tmp_path / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    counter = Sglang().load_counter(str(tmp_path), PromptOptions())
    theirs = Official(str(tmp_path)).tokenizer
    for prompt in ("  a  42\n", CODE, "é 漢字 2048"):
        assert counter.count_prompt(prompt, {}) == len(theirs.encode(prompt))
