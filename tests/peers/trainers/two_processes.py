"""One of two processes that train with EveryRowTrainer. It writes what it saw to a file."""

import json
import os
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from trl import GRPOConfig

from rollfit.core.errors import RollfitError
from rollfit.training import UntrainableError
from rollfit.training.trl import EveryRowTrainer, RolloutFunc, recorded_reward
from rollfit.training.trl.driver import Driver
from tests.peers.trainers import cpu, tasks


def trainer_for(fates, run, model, vllm_url, gateway_url):
    config = GRPOConfig(
        output_dir=run,
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=vllm_url,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=4,
        per_device_eval_batch_size=1,
        loss_type="grpo",
        ddp_backend="gloo",
        **cpu.SETTINGS,
        **cpu.EVALUATION,
    )
    return EveryRowTrainer(
        model=model,
        args=config,
        train_dataset=tasks.dataset(fates),
        eval_dataset=tasks.dataset(tasks.EVALUATION),
        rollout_func=RolloutFunc(
            play=tasks.play, failure_reward=tasks.FAILURE_REWARD, gateways=gateway_url
        ),
        reward_funcs=recorded_reward,
    )


def main(*arguments):
    rank = int(os.environ["RANK"])
    # A file, since the store that torchrun makes listens on every interface.
    meeting = Path("meeting").absolute().as_uri()
    torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
    trainer = trainer_for(tasks.TRAINING, "every-row", *arguments)
    trainer.train()
    seen = {"logs": trainer.state.log_history, "processes": trainer.accelerator.num_processes}
    trainer = trainer_for([["overflows"]] * 2, "untrainable", *arguments)
    try:
        trainer.train()
    except UntrainableError as error:
        seen["dropped"] = error.counts
    try:
        with patch.object(Driver, "generate", side_effect=ZeroDivisionError):
            trainer.evaluate()
    except ZeroDivisionError as error:
        seen["error"] = type(error).__name__
    except RollfitError as error:
        seen["error"] = str(error)
    Path(f"seen-{rank}.json").write_text(json.dumps(seen))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    with cpu.without_nccl():
        main(*sys.argv[1:])
