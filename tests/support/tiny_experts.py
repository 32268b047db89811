"""A tiny Qwen3-MoE with random weights, on real vLLM, and transformers' router to check it by.

    moe.routes(moe.weights(seed=0), ids)    # of all but the last id: (tokens - 1, layers, top-k)

It has SmolLM2's tokenizer. As tiny_model.py does, this file also runs as a worker.
"""

import contextlib
import tempfile
from pathlib import Path

from tests.support import servers, tiny_model

NAME = tiny_model.NAME
LAYERS, TOP_K = 3, 4
# What each release needs on a CPU: see experts_shim.
_FLAGS = {"0.24": ["--worker-extension-cls", "cpu_routes.Extension"], "0.32": []}
_ENV = {"0.24": {}, "0.32": {"TRITON_INTERPRET": "1", "VLLM_USE_V2_MODEL_RUNNER": "1"}}


class TinyExperts(tiny_model.TinyModel):
    release = None

    def weights(self, seed):
        folder = self._folder / f"seed-{seed}"
        if not folder.exists():
            self._ask("build", str(folder), seed)
        return folder

    def routes(self, weights, ids):
        """Each token's experts in each layer, sorted."""
        return self._ask("routes", str(weights), list(map(int, ids)))


@contextlib.contextmanager
def tiny_experts(release):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tiny-experts-")))
        model = TinyExperts(stack.enter_context(tiny_model.start_worker(__name__)), folder)
        model.release = release
        model.url = stack.enter_context(_server(model.weights(seed=0), release)).url
        yield model


def _server(weights, release):
    flags = ["--served-model-name", NAME, "--block-size", tiny_model.BLOCK, *servers.MIDDLEWARE]
    flags += ["--enable-return-routed-experts", "--enable-prompt-tokens-details"]
    flags += ["--logprobs-mode", "processed_logprobs", "--max-num-seqs", 4, *_FLAGS[release]]
    paths = f"{Path(__file__).with_name('experts_shim')}:{servers.ROOT / 'proxy'}"
    env = tiny_model.ENV | _ENV[release] | {"PYTHONPATH": paths}
    return servers.start_vllm(tiny_model.WINDOW, *flags, release=release, model=weights, env=env)


# The worker


def _build(folder, seed, experts=16):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(servers.MODEL)
    config = transformers.Qwen3MoeConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        moe_intermediate_size=32,
        num_hidden_layers=LAYERS,
        num_experts=experts,
        num_experts_per_tok=TOP_K,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=32,
        max_position_embeddings=tiny_model.WINDOW,
        eos_token_id=tokenizer.eos_token_id,
        initializer_range=0.2,  # at the usual 0.02, a token's context would hardly change its route
    )
    torch.manual_seed(seed)
    model = transformers.Qwen3MoeForCausalLM(config)
    model.generation_config = transformers.GenerationConfig(
        do_sample=True, eos_token_id=tokenizer.eos_token_id
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _routes(folder, ids):
    import torch
    from transformers import Qwen3MoeForCausalLM

    model = Qwen3MoeForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        output = model(torch.tensor([ids[:-1]]), output_router_logits=True, logits_to_keep=1)
    return torch.stack(output.router_logits, 1).topk(TOP_K).indices.sort().values.tolist()


if __name__ == "__main__":
    tiny_model.work({"build": _build, "routes": _routes})
