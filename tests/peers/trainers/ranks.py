"""Run a module as two processes of one job. Each writes what it saw to seen-RANK.json."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import torch
from trl import GRPOConfig

from tests.peers.trainers import cpu
from tests.support import servers


def run(module, *arguments, **variables):
    """In the current folder."""
    command = [sys.executable, "-m", module, *arguments]
    env = os.environ | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **variables}
    ranks = [subprocess.Popen(command, env=env | {"RANK": n, "LOCAL_RANK": n}) for n in "01"]
    try:
        servers.wait_for(lambda: {rank.poll() for rank in ranks} - {None, 0} or _done(ranks), 800)
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.wait() for rank in ranks] == [0, 0]
    return [json.loads(Path(f"seen-{rank}.json").read_text()) for rank in "01"]


def _done(processes):
    return all(process.poll() is not None for process in processes)


@contextlib.contextmanager
def joined():
    """For the module: gives its rank."""
    rank = int(os.environ["RANK"])
    # A file, since the store that torchrun makes listens on every interface.
    meeting = Path("meeting").absolute().as_uri()
    torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
    yield rank
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def config(run, vllm_url, **settings):
    own = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": vllm_url}
    return GRPOConfig(output_dir=run, ddp_backend="gloo", **own | cpu.SETTINGS | settings)
