"""One of two processes that train with EveryRowTrainer. It writes what it saw to a file."""

import json
import sys
from pathlib import Path
from unittest.mock import patch

from rollfit.core.errors import RollfitError
from rollfit.training import UntrainableError
from rollfit.training.trl import EveryRowTrainer, RolloutFunc, recorded_reward
from rollfit.training.trl.driver import Driver
from tests.peers.trainers import cpu, ranks, tasks


def trainer_for(fates, run, model, vllm_url, gateway_url):
    config = ranks.config(
        run,
        vllm_url,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=4,
        per_device_eval_batch_size=1,
        loss_type="grpo",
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


def main(rank, *arguments):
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


if __name__ == "__main__":
    with cpu.without_nccl(), ranks.joined() as rank:
        main(rank, *sys.argv[1:])
