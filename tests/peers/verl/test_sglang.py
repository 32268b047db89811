"""verl on SGLang: what is refused, and two steps on a real one."""

import os

import pandas as pd
import pytest

from rollfit.core.errors import ConfigError
from rollfit.training.verl.check import composed
from rollfit.training.verl.config import checked_options
from tests.peers.findings import kinds
from tests.peers.sglang import real
from tests.peers.verl import launch
from tests.support import servers

MODEL = "actor_rollout_ref.model"
ROLLOUT = "actor_rollout_ref.rollout"
SGLANG = f"{ROLLOUT}.engine_kwargs.sglang"
ON_SGLANG = [f"{ROLLOUT}.name=sglang", f"+{SGLANG}.tool_call_parser=qwen"]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """verl's environment has no SGLang, so this gives it the metadata of a release."""

    def install(version):
        folder = tmp_path / "installed" / f"sglang-{version}.dist-info"
        folder.mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: sglang\nVersion: {version}\n")
        monkeypatch.syspath_prepend(folder.parent)
        monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}:{folder.parent}")

    return install


def checked(*more):
    config = composed([*launch.documented()[1], *ON_SGLANG, *more])
    checked_options(config)
    return config


@pytest.mark.parametrize("version", [None, "0.5.12.post1"])
def test_an_sglang_that_gives_no_ids_is_refused(install, version):
    if version:
        install(version)
    with pytest.raises(ConfigError, match="no token ids"):
        checked()


@pytest.mark.parametrize(
    ("wrong", "setting"),
    [
        (f"~{SGLANG}.tool_call_parser", f"{SGLANG}.tool_call_parser"),
        ("trainer.v1.trainer_mode=colocate_async", "trainer.v1.trainer_mode"),
        (f"{MODEL}.lora_rank=8", f"{MODEL}.lora.merge"),
        (f"{MODEL}.custom_chat_template=text", f"{MODEL}.custom_chat_template"),
        ("+data.mm_processor_kwargs.max_pixels=4096", "data.mm_processor_kwargs"),
        (
            f"{ROLLOUT}.enable_rollout_routing_replay=true",
            f"{ROLLOUT}.enable_rollout_routing_replay",
        ),
        (
            f"{ROLLOUT}.top_p=0.9 algorithm.rollout_correction.rollout_is=token",
            "algorithm.rollout_correction",
        ),
    ],
)
def test_what_only_vllm_can_do_is_refused(install, wrong, setting):
    install("0.5.13")
    with pytest.raises(ConfigError) as refusal:
        checked(*wrong.split())
    assert list(kinds(str(refusal.value))) == [setting]


def test_sglang_gets_the_recipes_template_settings(install):
    install("1.0.1")
    config = checked("+data.apply_chat_template_kwargs.effort=low", f"{MODEL}.tokenizer_path=other")
    assert config.actor_rollout_ref.rollout.engine_kwargs.sglang == {
        "tool_call_parser": "qwen",
        "tokenizer_path": "other",
        "default_chat_template_kwargs": {"effort": "low"},
    }


@pytest.mark.variant
def test_two_steps_on_real_sglang(install, tmp_path, model):
    install("1.0.1")
    fates = ["three_turns", "overflow_on_turn_1", "sub_agents", "with_tools"]
    tasks = [
        {
            "prompt": [{"role": "user", "content": f"This is task {name}."}],
            "data_source": "fates",
            "name": name,
            "fates": fates,
            "rewards": [1, -1, 2, 4],
        }
        for name in "ab"
    ]
    for split in ("train", "val"):
        pd.DataFrame(tasks).to_parquet(tmp_path / f"{split}.parquet")
    server = real.sglang(model, "--tool-call-parser", "qwen", "--max-total-tokens", 4096)
    server.command[0] = str(servers.environment("sglang") / "bin/python")
    more = [*ON_SGLANG, f"{MODEL}.external_lib=tests.peers.verl.sglang_workers"]
    more += [f"{ROLLOUT}.n=4", "data.train_batch_size=1", "trainer.val_before_train=false"]
    with server:
        run = launch.main_ppo(tmp_path, model, tmp_path, server.url, *more)

    for step, task in enumerate("ab", 1):
        sampled = [token for seat in (0, 2, 3) for _, ids in run.turns(task, seat) for token in ids]
        trained = []
        for row in run.rows(step):
            tokens = zip(
                row["responses"],
                row["response_mask"],
                row["old_log_probs"],
                row["rollout_log_probs"],
                strict=True,
            )
            for token, has_loss, trainers, servers_own in tokens:
                if has_loss:
                    trained.append(token)
                    assert servers_own == pytest.approx(trainers, abs=0.01)
        assert sorted(trained) == sorted(sampled)
        assert run.logged(step)["rollfit/dropped/prompt_too_long"] == 1
