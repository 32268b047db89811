"""A SkyRL job in a folder: its command line, and what it leaves behind."""

import json
import os
import pickle
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from subprocess import PIPE, STDOUT

import pytest
import ray
from skyrl.train.dataset import PromptDataset
from skyrl.train.entrypoints import main_base
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rollfit.training.skyrl.config import read_arguments
from rollfit.training.skyrl.entry import Experiment

FAILURE_REWARD = -1.0
PROMPT_CAP = 96
ADMIN_KEY = "a-key-that-no-log-may-have"


def _dataset_without_workers(**arguments):
    return PromptDataset(**arguments | {"num_workers": 0})


class SkyrlJob:
    def __init__(self, folder, model, server, train, evaluation=None, **settings):
        """`train` and `evaluation` give each task's name the roles of its rollouts."""
        self.folder = folder
        group_size = len(next(iter(train.values())))
        self.settings = {
            "trainer.override_entrypoint": "rollfit.training.skyrl",
            "rollfit.play": f"{Path(__file__).with_name('agent.py')}:play",
            "rollfit.failure_reward": FAILURE_REWARD,
            "rollfit.retries": 0,  # since each play takes the next role
            "rollfit.store_dir": folder / "stores",
            "data.train_data": [str(self._dataset("train", train))],
            "data.dataloader.num_workers": 0,
            "trainer.policy.model.path": model,
            "trainer.policy.optimizer_config.lr": 1.0,
            "trainer.train_batch_size": len(train),
            "trainer.policy_mini_batch_size": len(train),
            "trainer.max_prompt_length": 64,
            "trainer.algorithm.use_kl_loss": False,
            "trainer.algorithm.policy_loss_type": "regular",  # which takes the trainer's logprobs
            "trainer.eval_interval": 0,
            "trainer.ckpt_interval": 0,
            "trainer.ckpt_path": folder / "checkpoints",
            "trainer.export_path": folder / "exports",
            "trainer.log_path": folder / "logs",
            "trainer.logger": "tensorboard",
            "trainer.dump_data_batch": True,
            "generator.n_samples_per_prompt": group_size,
            "generator.max_input_length": PROMPT_CAP,
            "generator.sampling_params.max_generate_length": 6,
            "generator.sampling_params.temperature": 0.8,
            "generator.inference_engine.served_model_name": "tiny",
            # For want of a GPU:
            "trainer.placement.colocate_all": False,
            "trainer.placement.colocate_policy_ref": False,
            "trainer.enable_ray_gpu_monitor": False,
            "trainer.log_mfu": False,
            "generator.inference_engine.run_engines_locally": False,
            "generator.inference_engine.external_proxy_url": server,
            "generator.inference_engine.enable_ray_prometheus_stats": False,
        }
        if evaluation:
            self.settings |= {
                "data.val_data": [str(self._dataset("evaluation", evaluation))],
                "trainer.eval_interval": 1,
                "generator.eval_n_samples_per_prompt": len(next(iter(evaluation.values()))),
            }
        self.settings |= settings

    @property
    def arguments(self):
        return [f"{key}={value}" for key, value in self.settings.items()]

    def run_as_a_user(self):
        command = [sys.executable, "-m", "skyrl.train.entrypoints.main_base", *self.arguments]
        # SkyRL hands its own variables to Ray's workers, and not TensorBoard's.
        ray_job = {
            "runtime_env": {"env_vars": {"TENSORBOARD_DIR": str(self.folder / "tensorboard")}}
        }
        env = os.environ | {
            "ROLLFIT_ADMIN_KEY": ADMIN_KEY,
            "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps(ray_job),
        }
        return subprocess.run(command, env=env, stdout=PIPE, stderr=STDOUT, text=True)

    def run_here(self):
        """What the entry point has Ray run, which spares the imports of several new processes."""
        cfg, options = read_arguments(self.arguments)
        if not ray.is_initialized():
            ray.init()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TENSORBOARD_DIR", str(self.folder / "tensorboard"))
            patch.setattr(main_base, "PromptDataset", _dataset_without_workers)
            Experiment(cfg, options).run()

    def logged(self):
        """By step, what reached SkyRL's tracker."""
        events = EventAccumulator(str(self.folder / "tensorboard")).Reload()
        steps = defaultdict(dict)
        for name in events.Tags()["scalars"]:
            for event in events.Scalars(name):
                steps[event.step][name] = event.value
        return dict(steps)

    def plays(self):
        return list(map(json.loads, (self.folder / "plays.jsonl").read_text().splitlines()))

    def batch(self, step):
        """As SkyRL had it when it had worked out the advantages."""
        dump = self.folder / f"exports/dumped_data/global_step_{step}_training_input.pkl"
        return pickle.loads(dump.read_bytes())

    def _dataset(self, name, tasks):
        file = self.folder / f"{name}.json"
        rows = [
            {
                "prompt": [{"role": "user", "content": f"Do {task}."}],
                "name": task,
                "roles": roles,
                "folder": str(self.folder),
            }
            for task, roles in tasks.items()
        ]
        file.write_text(json.dumps(rows))
        return file
