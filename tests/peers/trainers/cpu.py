"""TRL's server mode on a CPU. The one stand-in is for NCCL: the weights go through a file.

TRL itself still decides when to send which tensors, and vLLM loads them.
"""

import tempfile
from contextlib import ExitStack
from unittest.mock import patch

from safetensors.torch import save_file
from trl.generation import vllm_client, vllm_generation

from tests.support.servers import fetch

TEMPERATURE = 0.7
LEARNING_RATE = 0.05
SETTINGS = {
    "num_generations": 4,
    "max_completion_length": 6,
    "temperature": TEMPERATURE,
    "shuffle_dataset": False,
    # With these, a step is the gradient times the rate.
    "optim": "sgd",
    "learning_rate": LEARNING_RATE,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "max_steps": 2,
    "logging_steps": 1,
    "save_steps": 1,
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
    "disable_tqdm": True,
}
EVALUATION = {"eval_strategy": "steps", "eval_steps": 1, "num_generations_eval": 1}


def _send_by_file(client, metadata, named_params):
    with tempfile.TemporaryDirectory() as folder:
        save_file(dict(named_params), f"{folder}/model.safetensors")
        call = {"method": "reload_weights", "kwargs": {"weights_path": folder}}
        fetch(f"{client.base_url}/collective_rpc", call, timeout=300)


def _check_for_an_engine(client, device):
    assert client.get_server_info()["weight_transfer_config"]["backend"] == "nccl"


def _is_vllm_available(min_version=None):
    """TRL asks for a version only to use what came after the server's 0.32."""
    return min_version is None


def without_nccl():
    stack = ExitStack()
    stack.enter_context(patch.dict("os.environ", TRL_EXPERIMENTAL_SILENCE="1"))
    for module in (vllm_client, vllm_generation):  # which import vLLM for its NCCL code alone
        stack.enter_context(patch.object(module, "is_vllm_available", _is_vllm_available))
    methods = {"init_communicator": _check_for_an_engine, "update_named_params": _send_by_file}
    stack.enter_context(patch.multiple(vllm_client.VLLMClient, **methods))
    return stack
