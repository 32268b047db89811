"""TRL's SFTTrainer on each export of a store from real vLLM, by the code of docs/export.md."""

import functools
import json
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import trl
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl.chat_template_utils import qwen2_5_chat_template

from rollfit.training import Client
from tests.support import servers
from tests.support.words import assistant, system, tool, user
from tests.training.pages import blocks, run_block

IGNORED = -100
YES = {"choice": ["Yes, it is.", "No, it is not."]}
# Each tool has its own arguments, which a file with one struct for all would mix up.
ARGUMENTS = {"weather": {"city": ["Oslo", "Lima"]}, "clock": {"zone": ["UTC", "CET"]}}


def tool_named(name):
    properties = {key: {"enum": values} for key, values in ARGUMENTS[name].items()}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    schema["additionalProperties"] = False
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": True}}


def play(rollout, name):
    """Returns the replies that are to carry loss. All the others are made to be left out."""

    def ask(messages, url=rollout.base_url, **fields):
        fields = {"max_tokens": 100, "temperature": 0, **fields}
        with openai.OpenAI(base_url=url, api_key="EMPTY", timeout=600) as client:
            reply = client.chat.completions.create(model=servers.MODEL, messages=messages, **fields)
        return reply.choices[0]

    tools = [tool_named(name)]
    history = [system("Be brief."), user("What is 2 + 2?"), assistant("Four."), user("Look it up.")]
    forced = {"type": "function", "function": {"name": name}}
    called = ask(history, tools=tools, tool_choice=forced)
    (call,) = called.message.tool_calls
    history += [called.message.model_dump(exclude_none=True), tool(call.id, "It is cold.")]
    history.append(user("Tell me a long story."))
    cut = ask(history, tools=tools, tool_choice="none", max_tokens=2)
    assert cut.finish_reason == "length"
    history += [assistant(cut.message.content), user("Is it cold? Say yes or no.")]
    answer = ask(history, tools=tools, tool_choice="none", extra_body={"structured_outputs": YES})
    assert answer.finish_reason == "stop"
    ask([user("Was that polite?")], rollout.judge_url, extra_body={"structured_outputs": YES})
    return called, answer


@pytest.fixture(scope="module")
def played(vllm_url, tmp_path_factory):
    """The folder of the store, and the replies of its good rollouts."""
    folder = tmp_path_factory.mktemp("sft")
    with servers.rollfit(vllm_url, folder / "rollfit.db", "--store-text") as gateway:
        client = Client(gateway.url)

        def scored(name, reward):
            with client.rollout(step=0, group_id=name) as rollout:
                rollout.reward = reward
                return play(rollout, name)

        with ThreadPoolExecutor() as pool:
            first, second, _ = pool.map(scored, ["weather", "clock", "weather"], [1, 1, 0])
    return folder, [*first, *second]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A tiny random model with the policy's tokenizer, and a template that shows tool calls."""
    folder = tmp_path_factory.mktemp("student")
    tokenizer = AutoTokenizer.from_pretrained(servers.MODEL)
    tokenizer.chat_template = qwen2_5_chat_template
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    config.initializer_range = 0.5  # so that tokens differ in their loss
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def exported(folder, format, suffix):
    """By the page's command for this format."""
    (line,) = [line for line in blocks("export.md", "sh")[0].splitlines() if format in line]
    *command, _ = shlex.split(line)
    subprocess.run([sys.executable, "-m", *command, f"{format}.{suffix}"], cwd=folder, check=True)
    return folder / f"{format}.{suffix}"


def stretches(labels):
    """The runs of tokens with loss."""
    found, before = [], IGNORED
    for label in labels:
        if label != IGNORED:
            found += [[]] if before == IGNORED else []
            found[-1].append(label)
        before = label
    return found


def as_qwen_writes(reply):
    text = reply.message.content or ""
    for call in reply.message.tool_calls or ():
        function = {"name": call.function.name, "arguments": json.loads(call.function.arguments)}
        text += f"<tool_call>\n{json.dumps(function)}\n</tool_call>"
    return f"{text}<|im_end|>"


@pytest.mark.parametrize(("kind", "suffix"), [("json", "jsonl"), ("parquet", "parquet")])
@pytest.mark.parametrize("format", ["tokens", "messages"])
def test_a_step_puts_loss_on_the_policys_whole_replies_and_on_nothing_else(
    played, model, format, kind, suffix, tmp_path, monkeypatch
):
    folder, good = played
    file = exported(folder, format, suffix)
    steps = []

    class Watched(trl.SFTTrainer):
        def compute_loss(self, model, inputs, *arguments, **options):
            steps.append((self, inputs["input_ids"].clone(), inputs["labels"].clone()))
            return super().compute_loss(model, inputs, *arguments, **options)

    on_a_cpu = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    one_step = {"max_steps": 1, "logging_steps": 1, "save_strategy": "no", "report_to": "none"}
    config = functools.partial(trl.SFTConfig, tmp_path, **on_a_cpu, **one_step)
    monkeypatch.setattr(trl, "SFTConfig", config)
    monkeypatch.setattr(trl, "SFTTrainer", Watched)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    run_block("export.md", KIND=kind, FILE=str(file), MODEL=str(model))

    ((trainer, ids, labels),) = steps
    with_loss = [each for row in labels.tolist() for each in stretches(row)]
    if format == "tokens":
        assert sorted(with_loss) == sorted(reply.token_ids for reply in good)
    else:
        decode = trainer.processing_class.decode
        texts = [decode(each).strip() for each in with_loss]
        assert sorted(texts) == sorted(map(as_qwen_writes, good))
        for name in ARGUMENTS:
            assert sum(json.dumps(tool_named(name)) in decode(row) for row in ids) == 1

    before = LlamaForCausalLM.from_pretrained(model)
    loss = before(input_ids=ids, labels=labels).loss.item()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(loss, rel=1e-3)
    assert not torch.equal(trainer.model.lm_head.weight, before.lm_head.weight)
