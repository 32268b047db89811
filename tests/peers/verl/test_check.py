"""`rollfit check verl`, and the table of verl's settings that it shares with a job's start."""

import dataclasses
from functools import partial

import hydra
import pytest
from omegaconf import OmegaConf
from verl.trainer.config import AlgoConfig
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.dataset.rl_dataset import RLHFDataset
from verl.workers.config import RolloutConfig

from rollfit.core.errors import ConfigError
from rollfit.training.plugin.findings import flattened, judge
from rollfit.training.verl.config import config_folder
from rollfit.training.verl.manager import Manager
from rollfit.training.verl.settings import SETTINGS
from tests.peers import findings
from tests.peers.findings import kinds
from tests.peers.verl.launch import documented
from tests.peers.verl.test_refusals import ROLLOUT, start

OF_EACH_KIND = [
    f"{ROLLOUT}.top_p=0.9",
    f"{ROLLOUT}.dtype=float16",
    f"{ROLLOUT}.multi_turn.tool_config_path=tools.yaml",
    f"{ROLLOUT}.over_sample_rate=0.1",
    f"{ROLLOUT}.gpu_memory_utilization=0.9",
    "data.max_prompt_length=77",  # which several defaults follow
    "+algorithm.from_a_fork=canary",
]


check = partial(findings.check, "verl")


@pytest.mark.parametrize("engine", ["dp", "megatron", "veomni", "torchtitan"])
def test_every_setting_of_verls_is_judged(engine):
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        composed = hydra.compose("ppo_trainer", [f"model_engine={engine}"])
    settings = flattened(OmegaConf.to_container(composed))
    # With a plus, a user can also set the fields that only verl's classes have.
    settings |= flattened(dataclasses.asdict(RolloutConfig(name="vllm")), f"{ROLLOUT}.")
    settings |= flattened(dataclasses.asdict(AlgoConfig()), "algorithm.")
    set_by_users = [name for name in settings if not name.endswith("_target_")]
    unjudged = [
        each.setting for each in judge(SETTINGS, set_by_users, []) if each.kind == "unknown"
    ]
    # A section that a class leaves empty is judged by the settings that the files give it.
    assert [name for name in unjudged if not any(s.startswith(f"{name}.") for s in settings)] == []


def test_check_prints_what_the_start_of_the_job_prints(capsys):
    status, printed, errors = check(*documented()[1], *OF_EACH_KIND)
    assert (status, errors) == (0, "")
    found = kinds(printed)
    assert found[f"{ROLLOUT}.top_p"] == "Translated"
    assert found[f"{ROLLOUT}.dtype"] == "Honoured"
    assert found[f"{ROLLOUT}.multi_turn.tool_config_path"] == "Replaced by play"
    assert found[f"{ROLLOUT}.over_sample_rate"] == "Unused"
    assert found["algorithm.from_a_fork"] == "Unknown to rollfit"
    assert found.keys().isdisjoint({f"{ROLLOUT}.gpu_memory_utilization", f"{ROLLOUT}.top_k"})
    assert found.keys().isdisjoint({f"{ROLLOUT}.prompt_length", "distillation"})
    assert "canary" not in printed
    start(" ".join(OF_EACH_KIND))
    assert printed == f"{capsys.readouterr().out}Nothing is refused.\n"


def test_check_names_every_refusal_at_once():
    wrong = [f"{ROLLOUT}.ignore_eos=true", "algorithm.adv_estimator=remax", "data.video_key=videos"]
    status, printed, errors = check(*documented()[1], *wrong, "~rollfit.play", f"{ROLLOUT}.top_k=9")
    assert status == 1
    assert kinds(errors).keys() == {"rollfit", *(each.split("=")[0] for each in wrong)}
    assert kinds(printed)[f"{ROLLOUT}.top_k"] == "Translated"


def test_check_reads_a_configuration_file_of_the_users(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        f"hydra: {{searchpath: ['file://{config_folder()}']}}\n"
        "defaults: [ppo_trainer, _self_]\n"
        "actor_rollout_ref: {rollout: {ignore_eos: true}}\n"
    )
    status, _, errors = check(f"--config-path={tmp_path}", "-cn", "mine", *documented()[1])
    assert (status, list(kinds(errors))) == (1, [f"{ROLLOUT}.ignore_eos"])


def test_an_argument_that_verl_would_not_take_is_named():
    status, _, errors = check(f"{ROLLOUT}.temprature=1")
    assert status == 1
    assert errors.startswith("rollfit check: verl cannot read these arguments")
    assert "temprature" in errors


def test_a_job_finds_a_video_in_its_data():
    dataset = object.__new__(RLHFDataset)
    vars(dataset).update(image_key="images", video_key="videos", audio_key="audios", processor=1)
    row = {"prompt": [{"role": "user", "content": "<video>What is it?"}]}
    messages = dataset._build_messages(row | {"videos": ["cat.mp4"]}, "prompt")
    with pytest.raises(ConfigError, match="A task has a video"):
        object.__new__(Manager)._task({"raw_prompt": messages})


def test_a_recipe_that_names_the_removed_mode_can_start_its_servers():
    rollout = start(f"{ROLLOUT}.mode=sync").config.actor_rollout_ref.rollout
    assert omega_conf_to_dataclass(rollout).mode == "async"
