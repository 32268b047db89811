"""Run the command at the top of docs/verl.md, and bring back what it trained on and logged."""

import ast
import contextlib
import functools
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from rollfit.training.verl.config import config_folder
from tests.support import servers, tiny_model

PROMPT_LENGTH, RESPONSE_LENGTH = 96, 64
TEMPERATURE = 0.7
TASKS_PER_STEP = 3
_VLLM = "actor_rollout_ref.rollout.engine_kwargs.vllm"
_USERS_VLLM = [
    f"+{_VLLM}.middleware=tests.peers.verl.faults.FailOnRequest",
    f"+{_VLLM}.scheduler_cls=tests.peers.verl.scheduler.Lingering",
]


def documented():
    """The module, and its overrides."""
    page = (servers.ROOT / "docs/verl.md").read_text()
    block = re.search(r"^```bash\n(.*?)^```", page, re.M | re.S)[1]
    block = block.replace("my_agent.py", str(Path(__file__).with_name("agent.py")))
    _, _, module, *overrides = shlex.split(block.replace("\\\n", ""))
    return module, overrides


def vllm_flags(engine_kwargs):
    """By verl's own function, taken out of a module that imports vLLM."""
    module = config_folder().parents[1] / "workers/rollout/vllm_rollout/utils.py"
    name = "build_cli_args_from_config"
    (function,) = [n for n in ast.parse(module.read_text()).body if getattr(n, "name", "") == name]
    scope = {"Any": object, "json": json}
    exec(ast.unparse(function), scope)
    return scope[name](engine_kwargs)


@functools.cache
def server_flags(*more):
    """Those of the page's command, once verl has made its trainer, and with it the plug-in."""
    from omegaconf import OmegaConf
    from verl.trainer.ppo.v1 import get_trainer_cls

    from rollfit.training.verl.check import composed

    config = composed([*documented()[1], *_USERS_VLLM, *more])
    get_trainer_cls("sync")(config=config)
    return vllm_flags(OmegaConf.to_container(OmegaConf.select(config, _VLLM)))


def start_vllm(model, *more, overrides=()):
    """The release that verl pins. `more` are its flags, and `overrides` are verl's."""
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    assert not routes, "Ray listens on every interface, so run `scripts/peers verl`."
    flags = [*server_flags(*overrides), *more]
    flags += ["--logprobs-mode", "processed_logprobs"]  # verl's default
    flags += ["--block-size", tiny_model.BLOCK, "--num-gpu-blocks-override", 1024]  # to save memory
    env = {"OMP_NUM_THREADS": "1", "VLLM_CPU_KVCACHE_SPACE": "1"}
    env["PYTHONPATH"] = os.environ["PYTHONPATH"]
    return servers.start_vllm(tiny_model.WINDOW, *flags, release="0.24", model=model, env=env)


def _job(model, data):
    """What any job sets: its model, its data and its sizes."""
    return f"""
        +rollfit.retries=0 actor_rollout_ref.model.path={model}
        data.train_files={data}/train.parquet data.val_files={data}/val.parquet
        +data.cache_dir={data}/cache data.shuffle=false data.dataloader_num_workers=0
        data.train_batch_size={TASKS_PER_STEP} data.gen_batch_size=1 data.val_batch_size=2
        data.max_prompt_length={PROMPT_LENGTH} data.max_response_length={RESPONSE_LENGTH}
        actor_rollout_ref.actor.optim.lr=0.01
        actor_rollout_ref.actor.ppo_mini_batch_size=1
        actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=1
        actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=1
        actor_rollout_ref.rollout.temperature={TEMPERATURE}
        actor_rollout_ref.rollout.tensor_model_parallel_size=1
        actor_rollout_ref.rollout.agent.num_workers=1
        transfer_queue.backend.SimpleStorage.num_data_storage_units=1
        reward.num_workers=0
        trainer.n_gpus_per_node=1 trainer.total_training_steps=2 trainer.logger=[file]
    """.split()


_ON_THE_CPU = """
    trainer.device=cpu
    actor_rollout_ref.model.external_lib=tests.peers.verl.workers
    actor_rollout_ref.model.use_remove_padding=false
    +actor_rollout_ref.model.override_config.attn_implementation=sdpa
    actor_rollout_ref.actor.fsdp_config.use_torch_compile=false
    ray_kwargs.ray_init.num_cpus=8 +ray_kwargs.ray_init.num_gpus=1
    +ray_kwargs.ray_init.include_dashboard=false +ray_kwargs.ray_init.object_store_memory=100000000
""".split()  # noqa: SIM905


def _lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@dataclass
class Run:
    folder: Path

    def rows(self, step, role="actor"):
        """As they reached the loss, without verl's padding."""
        rows = _lines(self.folder / "rows.jsonl")
        own = [row for row in rows if (row["step"], row["role"]) == (step, role)]
        return [row for row in own if not row["uid"].startswith("pad")]

    def turns(self, task, seat):
        """The ids of each prompt and reply, as the agent got them."""
        return _lines(self.folder / "plays" / f"{task}-{seat}.jsonl")

    def logged(self, step):
        entries = [entry for entry in _lines(self.folder / "log.jsonl") if entry["step"] == step]
        return {name: value for entry in entries for name, value in entry["data"].items()}


def main_ppo(folder, model, data, server_url, *more):
    module, overrides = documented()
    command = [sys.executable, "-m", module, *overrides, *_USERS_VLLM]
    command += [*_job(model, data), *_ON_THE_CPU, *more]
    (folder / "plays").mkdir()
    for _ in range(5):  # Ray gives a node a fixed time to start, which a busy machine can miss
        status = _run(command, folder, server_url)
        output = (folder / "output").read_text()
        if "timed out during startup" not in output:
            break
    assert status == 0, output[-8000:]
    return Run(folder)


def _run(command, folder, server_url):
    # Not under pytest's folder, whose path is too long for Ray's sockets.
    with tempfile.TemporaryDirectory() as home, (folder / "output").open("w") as output:
        # Ray asks the clouds' metadata services where it runs, unless its home has this file.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        env = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "TMPDIR": str(folder),  # which gets the gateways' stores
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_worker_register_timeout_seconds": "300",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "VERL_USE_EXTERNAL_MODULES": "tests.peers.verl.cpu",
            "VERL_FILE_LOGGER_PATH": str(folder / "log.jsonl"),
            "TEST_VERL_SERVER": server_url,
            "TEST_VERL_SERVER_FLAGS": json.dumps(server_flags()),
            "TEST_VERL_FOLDER": str(folder),
        }
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | servers.NO_TELEMETRY | servers.RAY_ENV | env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            return process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
