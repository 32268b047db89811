"""docs/quickstart.md as a reader follows it: its files are saved, and its commands are run."""

import os
import re
import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollfit.training import BatchOptions, Client
from tests.support import servers
from tests.training.pages import blocks

PAGE = "quickstart.md"
STEPS = [1, 2, 3]


class Reader:
    """Works in an empty folder, with free ports in place of the page's."""

    def __init__(self, folder):
        self.folder = folder
        self.ports = {port: servers.free_port() for port in (8000, 8100, 8077)}
        self.env = {"PYTHONPATH": str(servers.ROOT / "proxy"), "TMPDIR": str(folder)}
        commands = self._with_ports("".join(blocks(PAGE, "sh")))
        self.not_run = commands.replace("\\\n", "").splitlines()
        for block in blocks(PAGE):
            name = re.match(r"# (\w+\.py)\n", block)[1]
            (folder / name).write_text(self._with_ports(block))
        (folder / "tasks.jsonl").write_text(*blocks(PAGE, "json"))

    def _with_ports(self, text):
        return re.sub(r"\b\d{4}\b", lambda it: str(self.ports.get(int(it[0]), it[0])), text)

    def _take(self, holding):
        line = next(line for line in self.not_run if holding in line)
        self.not_run.remove(line)
        return line

    def _command(self, holding):
        program, *arguments = shlex.split(self._take(holding))
        programs = {"python": [sys.executable], "rollfit": [sys.executable, "-m", "rollfit"]}
        return [*programs[program], *arguments]

    def run(self, holding, **values):
        """`values` take the place of the page's words in capitals."""
        command = [values.get(word, word) for word in self._command(holding)]
        env = os.environ | self.env
        ended = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True)
        print(ended.stdout)
        assert ended.returncode == 0, ended.stderr
        return ended.stdout

    def serve(self, holding, port, ready):
        command = self._command(holding)
        return servers.Server(command, self.ports[port], ready=ready, env=self.env, cwd=self.folder)

    def vllm(self):
        command = ["bash", "-c", f"exec env {self._take('vllm')} --revision {servers.REVISION}"]
        on_loopback = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        port = self.ports[8000]
        return servers.Server(command, port, env=on_loopback, timeout=900, cwd=servers.ROOT)


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    reader = Reader(tmp_path_factory.mktemp("quickstart"))
    seen = SimpleNamespace(reader=reader)
    with reader.vllm(), reader.serve("rollfit serve", 8100, "/ready") as gateway:
        seen.evaluation = reader.run("rollfit eval")
        seen.doctor = reader.run("rollfit doctor")
        seen.progress = reader.run("python train.py")
        options = BatchOptions(max_prompt_tokens=64, max_response_tokens=40)
        with Client(gateway.url) as client:
            seen.samples = {step: list(client.samples(step, options)) for step in STEPS}
        read_the_rollouts(reader, seen)
    return seen


def read_the_rollouts(reader, seen):
    seen.listing = reader.run("rollfit show --store")
    seen.worst = min(seen.samples[1], key=lambda sample: sample.reward).rollout
    seen.transcript = reader.run("rollfit show ROLLOUT", ROLLOUT=seen.worst.rollout_id)
    with reader.serve("rollfit view", 8077, "/") as viewer:
        seen.steps_in_viewer = servers.wait_for(lambda: linked_steps(viewer.url), timeout=120)


def linked_steps(url):
    return {int(step) for step in re.findall(r'href="/step\?step=(\d+)', servers.fetch(url))}


def test_every_command_but_the_install_was_run(followed):
    assert [line.split()[0] for line in followed.reader.not_run] == ["pip"]
    assert " 0 failed" in followed.doctor


def test_the_evaluation_has_the_pages_lines_and_its_caps_fit_the_pages(followed):
    def labels(text):
        return re.findall(r"^(\S.*?)  ", text, re.M)

    assert labels(followed.evaluation) == labels(blocks(PAGE, "text")[0])
    assert re.search(r"^would carry loss .* 100%$", followed.evaluation, re.M)
    assert re.search(r"^Rows per rollout +1$", followed.evaluation, re.M)
    assert int(re.search(r"--max-prompt-tokens (\d+)", followed.evaluation)[1]) <= 64


def test_each_step_trains_all_that_the_latest_weights_sampled(followed):
    lines = re.findall(r"(\d+)/(\d+) tokens trained, gap (\S+)", followed.progress)
    for step, (trained, sampled, gap) in zip(STEPS, lines, strict=True):
        rows = [sample.row for sample in followed.samples[step]]
        assert len(rows) == 8, "one for each rollout"
        assert {row.weight_versions for row in rows} == {(step - 1, step - 1)}
        assert int(trained) == int(sampled) == sum(row.mask.sum() for row in rows)
        assert float(gap) < 1e-4


def test_the_saved_model_prefers_the_better_rollouts(followed, policy):
    folder = followed.reader.folder / "trained"
    trained = AutoModelForCausalLM.from_pretrained(folder)
    samples = [sample for step in STEPS for sample in followed.samples[step]]
    gain = preference(trained, samples) - preference(policy, samples)
    print("Gain:", gain)
    assert gain > 1
    assert AutoTokenizer.from_pretrained(folder).chat_template


def test_the_rollouts_can_be_read(followed):
    for sample in followed.samples[1]:
        assert sample.rollout.rollout_id in followed.listing
    assert followed.worst.group_id in followed.transcript
    assert "Answer with a number." in followed.transcript, "a prompt, decoded from its ids"
    assert followed.steps_in_viewer == set(STEPS)


@torch.no_grad()
def preference(model, samples):
    """The logprob of what each rollout sampled, weighted by its advantage."""
    total = 0.0
    for sample in samples:
        row = sample.row
        ids = torch.tensor([[*row.prompt, *row.response]])
        logits = model(ids[:, :-1], logits_to_keep=len(row.response)).logits[0]
        logprobs = logits.log_softmax(-1)[range(len(row.response)), row.response.tolist()]
        total += sample.advantage * float(logprobs.numpy() @ row.mask)
    return total
