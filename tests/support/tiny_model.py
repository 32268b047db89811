"""A tiny Llama with random weights, on real vLLM, and an independent forward pass to check it by.

    weights = tiny.weights(seed=1)
    tiny.load(weights)
    tiny.logprobs(weights, call["prompt_token_ids"], call["choices"][0]["token_ids"])

It has SmolLM2's tokenizer and Qwen2.5's sampling defaults, and its server gives processed logprobs.
torch lives in vLLM's environment, so this file also runs there as a worker, which answers one line
of JSON with another. Importing it needs only the standard library.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import servers

NAME = "tiny"
WINDOW = 512
BLOCK = 32  # tokens: vLLM caches only whole blocks
DEFAULTS = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05}
# A model this small gains nothing from threads.
ENV = {"OMP_NUM_THREADS": "1", "VLLM_CPU_KVCACHE_SPACE": "1"}


class TinyModel:
    name = NAME
    url = None

    def __init__(self, worker, folder):
        self._worker = worker
        self._folder = folder

    def weights(self, seed):
        """The folder of a whole model, whose weights are drawn from `seed`."""
        folder = self._folder / f"seed-{seed}"
        if not folder.exists():
            self._ask("build", str(folder), seed)
        return folder

    def load(self, weights):
        """Have vLLM reload its weights, and leave its prefix cache as it is."""
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(weights)}}
        servers.fetch(f"{self.url}/collective_rpc", call, timeout=300)

    def logprobs(self, weights, prompt_ids, reply_ids, temperature=1.0, logit_bias=None):
        """Those of the reply's tokens, by transformers, over the whole vocabulary."""
        return self._ask("forward", str(weights), prompt_ids, reply_ids, temperature, logit_bias)

    def _ask(self, *job):
        print(json.dumps(job), file=self._worker.stdin, flush=True)
        answer = self._worker.stdout.readline()
        if not answer:
            raise RuntimeError("The tiny model's worker has died. Its error is on stderr.")
        return json.loads(answer)


@contextlib.contextmanager
def tiny_model():
    """On the server that $TEST_TINY_VLLM_URL names, else on a new one."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tiny-model-")))
        model = TinyModel(stack.enter_context(start_worker()), folder)
        model.url = os.environ.get("TEST_TINY_VLLM_URL")
        if not model.url:
            model.url = stack.enter_context(_server(model.weights(seed=0))).url
        yield model


def _server(weights):
    flags = ["--served-model-name", NAME, "--block-size", BLOCK]
    flags += ["--logprobs-mode", "processed_logprobs"]
    return servers.start_vllm(WINDOW, *flags, model=weights, env=ENV)


def start_worker(module="tests.support.tiny_model"):
    """It ends when its input is closed."""
    return subprocess.Popen(
        [servers.environment("vllm-cpu") / "bin/python", "-m", module],
        env=os.environ | servers.NO_TELEMETRY | ENV | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"},
        cwd=servers.ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


# The worker


def build(folder, seed):
    """Also for a suite that has torch of its own."""
    import torch
    from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM

    tokenizer = _tokenizer()
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=WINDOW,
        eos_token_id=tokenizer.eos_token_id,
        # At the usual 0.02, all tokens are about as likely in any context, and no fault would show.
        initializer_range=0.2,
    )
    torch.manual_seed(seed)
    model = LlamaForCausalLM(config)
    model.generation_config = GenerationConfig(
        do_sample=True, eos_token_id=tokenizer.eos_token_id, **DEFAULTS
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@functools.cache
def _tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(servers.MODEL)


def _forward(folder, prompt_ids, reply_ids, temperature, logit_bias):
    import torch
    from transformers import LlamaForCausalLM

    model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        inputs = torch.tensor([prompt_ids + reply_ids[:-1]])
        logits = model(inputs, logits_to_keep=len(reply_ids)).logits[0]
        for token, bias in (logit_bias or {}).items():
            logits[:, int(token)] += bias
    logprobs = (logits / temperature).log_softmax(-1)
    return logprobs[range(len(reply_ids)), reply_ids].tolist()


def work(jobs):
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        with contextlib.redirect_stdout(sys.stderr):
            answer = jobs[name](*arguments)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    work({"build": build, "forward": _forward})
