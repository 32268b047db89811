"""Real vLLM on the CPU, the gateways in front of it, and how new weights get there."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
from transformers import LlamaForCausalLM, PreTrainedTokenizerFast

from examples.learn.agent import MODEL
from examples.learn.model import WINDOW
from rollfit.training import Client
from tests.support import servers

CAP = 128  # on prompts. Perfect play needs at most 120 tokens, and poor play up to 244.
MAX_REPLY = 8
# The model is too small to gain from threads, a worker process or compiled kernels.
VLLM_ENV = {
    "OMP_NUM_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
}


@dataclass(frozen=True)
class Servers:
    weights: Path
    vllm: str
    cutting: str  # a gateway that cuts a history which outgrows the cap
    refusing: str  # one that answers it with the overflow error
    uncapped: str  # one for the held-out tasks

    def load(self, model: LlamaForCausalLM, version: int) -> None:
        """Resuming also gives calls a new cache salt, so vLLM's prefix cache needs no reset."""
        model.save_pretrained(self.weights)
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(self.weights)}}
        with Client([self.cutting, self.refusing, self.uncapped]) as gateways:
            gateways.pause()
            httpx.post(f"{self.vllm}/collective_rpc", json=reload, timeout=300).raise_for_status()
            gateways.resume(weight_version=version)


@contextlib.contextmanager
def serve(model: LlamaForCausalLM, tokenizer: PreTrainedTokenizerFast) -> Iterator[Servers]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="rollfit-learn-")))
        weights = folder / "weights"
        model.save_pretrained(weights)
        tokenizer.save_pretrained(weights)
        flags = ["--served-model-name", MODEL, "--block-size", 32]
        vllm = stack.enter_context(servers.start_vllm(WINDOW, *flags, model=weights, env=VLLM_ENV))

        def gateway(name: str, *flags: object) -> str:
            """Runs `rollfit serve` with these flags."""
            store = folder / f"{name}.db"
            # This tokenizer renders a reply as it was sampled, so token-in would only cut more.
            flags += ("--max-response-tokens", MAX_REPLY, "--no-token-in")
            server = servers.rollfit(vllm.url, store, *flags)
            return stack.enter_context(server).url

        refuse = ["--truncate", "off", "--on-overflow", "error", "--max-drop-rate", 1]
        yield Servers(
            weights,
            vllm.url,
            cutting=gateway("cutting", "--max-prompt-tokens", CAP),
            refusing=gateway("refusing", "--max-prompt-tokens", CAP, *refuse),
            uncapped=gateway("uncapped"),
        )
