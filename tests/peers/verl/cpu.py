"""Stand-ins for the parts of verl that need a GPU. docs/verl.md lists them.

verl imports this in each of its processes, through $VERL_USE_EXTERNAL_MODULES. What takes long to
import is in workers.py, which it loads as the model's `external_lib`.
"""

import contextlib
import sys
import types

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import set_platform


def _nothing(*_, **__):
    return 0


class Cpu(PlatformCUDA):
    """Ray's books still show a GPU, so verl places its workers as it always does."""

    device_name = "cpu"
    device_module = types.SimpleNamespace(
        **dict.fromkeys(["empty_cache", "synchronize", "set_device"], _nothing),
        **dict.fromkeys(["memory_allocated", "max_memory_allocated"], _nothing),
        **dict.fromkeys(["memory_reserved", "max_memory_reserved"], _nothing),
        is_available=lambda: False,
        mem_get_info=lambda: (0, 0),
        get_device_name=lambda: "CPU",
    )
    set_device = synchronize = empty_cache = set_allocator_settings = _nothing

    def current_device(self):
        return torch.device("cpu")

    def nvtx_range(self, msg):
        return contextlib.nullcontext()


set_platform(Cpu())
# verl checks a LoRA's rank with a module that imports vLLM, which has an environment of its own.
sys.modules["verl.workers.rollout.vllm_rollout.utils"] = types.SimpleNamespace(
    get_vllm_max_lora_rank=int
)
# torchvision's environment also has a TRL, for its templates. verl would patch an older one.
sys.modules["trl"] = None
