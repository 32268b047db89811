"""The line that switches the plug-in on, in Hydra's own run of verl's configuration."""

import importlib.metadata
import subprocess
import sys

import pytest
from omegaconf import OmegaConf
from verl.trainer.ppo.v1 import get_trainer_cls

from rollfit.core.errors import ConfigError
from rollfit.training import verl as public
from rollfit.training.verl.check import composed
from rollfit.training.verl.config import config_folder
from rollfit.training.verl.switch import HOOKS, LINE, add_middleware
from tests.peers.verl.launch import documented, vllm_flags
from tests.peers.verl.test_refusals import VLLM, start

OWN = "rollfit.middleware.Middleware"
# main_ppo's first lines, which print what it would train with.
MAIN = f"""
import hydra, omegaconf
hydra.main({str(config_folder())!r}, "ppo_trainer", None)(
    lambda config: print(omegaconf.OmegaConf.to_yaml(config))
)()
"""


def hydra_run(folder, *arguments):
    (folder / "main.py").write_text(MAIN)
    command = [sys.executable, "main.py", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_one_line_sets_every_hook(tmp_path):
    config = OmegaConf.create(hydra_run(tmp_path, LINE).stdout)
    assert {key: OmegaConf.select(config, key) for key in HOOKS} == HOOKS


@pytest.mark.parametrize(
    ("argument", "error"),
    [
        ("trainer.v1.sampler.custom_sampler.name=Mine", "custom_sampler.name for itself"),
        ("--multirun", "++trainer.v1.sampler.custom_sampler.name=Sampler"),
    ],
)
def test_a_job_whose_hooks_cannot_be_set_does_not_start(tmp_path, argument, error):
    ended = hydra_run(tmp_path, argument, LINE)
    assert (ended.returncode, ended.stdout) == (1, "")
    assert error in ended.stderr


def test_the_hooks_can_be_set_without_the_line():
    overrides = [each for each in documented()[1] if each != LINE]
    config = composed(overrides + [f"++{key}={value}" for key, value in HOOKS.items()])
    assert isinstance(get_trainer_cls("sync")(config=config).replay_buffer, public.Sampler)


@pytest.mark.parametrize(
    ("given", "names"),
    [("null", []), ("a.A", ["a.A"]), ("[a.A,b.B]", ["a.A", "b.B"]), (OWN, [])],
)
def test_vllm_gets_the_middleware_once_and_keeps_the_users(given, names):
    config = composed([f"+{VLLM}.middleware={given}"])
    add_middleware(config)
    add_middleware(config)  # as when a printed configuration is used again
    flags = vllm_flags(OmegaConf.to_container(OmegaConf.select(config, VLLM)))
    assert flags == [word for name in [*names, OWN] for word in ("--middleware", name)]


def test_an_older_vllm_trains_only_in_sync_and_without_the_middleware(monkeypatch):
    version = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: "0.18.1" if name == "vllm" else version(name)
    )
    assert "middleware" not in OmegaConf.select(start("").config, VLLM)
    with pytest.raises(ConfigError, match=r"vLLM 0\.24 to 0\.36"):
        start("trainer.v1.trainer_mode=colocate_async")
