"""The command line, as SkyRL's own parser reads it."""

import importlib.metadata
import re
import shlex
import sys

import pytest
from skyrl.train.config import get_config_as_yaml_str
from skyrl.train.entrypoints import main_base

from rollfit.training.skyrl.config import job_of, read_arguments
from rollfit.training.skyrl.refusals import pin_of
from tests.peers.findings import kinds
from tests.support.servers import ROOT

ENGINE = "generator.inference_engine"
VLLM = f"{ENGINE}.engine_init_kwargs"
PLAY = "rollfit.play=tests.peers.skyrl.agent:play"


def documented():
    page = (ROOT / "docs/skyrl.md").read_text()
    command = re.search(r"```sh\n(python -m skyrl.*?)```", page, re.S)[1]
    given = [word for word in shlex.split(command.replace("\\\n", " ")) if "=" in word]
    return [*given, PLAY, "trainer.logger=console"]


def refusal(monkeypatch, arguments):
    """From SkyRL's own entry point."""
    monkeypatch.setattr(sys, "argv", ["main_base", *arguments])
    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("It was not refused."))
    with pytest.raises(SystemExit) as stopped:
        main_base.main()
    return str(stopped.value)


def test_the_documented_command_passes_both_checks_and_gives_the_caps():
    cfg, _ = read_arguments(documented())
    job = job_of(cfg, ["http://127.0.0.1:1"], 0)
    assert (job.max_prompt_tokens, job.max_response_tokens) == (16384, 2048)


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ("trainer.algorithm.dynamic_sampling.type=replace", "Use filter"),
        ("trainer.algorithm.loss_reduction=token_mean_legacy", "Use token_mean"),
        ("trainer.algorithm.advantage_estimator=mine", "reinforce++"),
        (
            "generator.n_samples_per_prompt=1 trainer.algorithm.advantage_estimator=rloo",
            "2 or more",
        ),
        ("trainer.fully_async.simulate_training=true", "Leave it out"),
        ("generator.chat_template.name_or_path=qwen3", "name_or_path=FILE"),
        (
            f"generator.chat_template_kwargs.a=1 {ENGINE}.external_proxy_url=http://127.0.0.1:1",
            "--default-chat-template-kwargs",
        ),
        ("generator.eval_sampling_params.max_generate_length=7", "which is 2048"),
        ("rollfit.batch.media=images", "no critic and no language_model_only"),
        (
            f"{ENGINE}.enable_return_sample_support_set=true generator.sampling_params.top_k=5",
            "out",
        ),
        (f"{ENGINE}.enable_pd=true", "Leave it out"),
        (f"{VLLM}.tool_call_parser=null", "rollfit.tools=false"),
        (f"{VLLM}.enable_auto_tool_choice=false", "rollfit.tools=false"),
    ],
)
def test_what_would_train_wrongly_is_refused_with_its_remedy(monkeypatch, settings, remedy):
    problem = refusal(monkeypatch, documented() + settings.split())
    (setting,) = kinds(problem)
    assert settings.startswith(setting) or setting == f"{VLLM}.tool_call_parser"
    assert remedy in problem


def test_sampling_that_cannot_be_pinned_is_refused(monkeypatch):
    setting = "generator.sampling_params.additional_kwargs.min_tokens=5"
    assert "min_tokens" in refusal(monkeypatch, [*documented(), setting])


def test_a_failure_reward_must_be_chosen(monkeypatch):
    arguments = [word for word in documented() if "failure_reward" not in word]
    assert "Set failure_reward" in refusal(monkeypatch, arguments)
    _, options = read_arguments([*arguments, "rollfit.failure_reward=null"])
    assert options.failure_reward is None


def test_an_agent_without_tools_needs_no_parser():
    arguments = [word for word in documented() if "tool" not in word]
    cfg, _ = read_arguments([*arguments, "rollfit.tools=false"])
    engine = cfg.generator.inference_engine.engine_init_kwargs
    assert engine == {"middleware": ["rollfit.middleware.Middleware"]}


@pytest.mark.parametrize("given", ["a.A", "[a.A]"])
@pytest.mark.parametrize(
    ("release", "own"), [("0.24.0", ["rollfit.middleware.Middleware"]), ("0.18.1", [])]
)
def test_the_middleware_joins_the_users_own_where_vllm_takes_it(monkeypatch, given, release, own):
    version = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: release if name == "vllm" else version(name)
    )
    setting = f"generator.inference_engine.engine_init_kwargs.middleware={given}"
    cfg, _ = read_arguments([*documented(), setting])
    assert cfg.generator.inference_engine.engine_init_kwargs["middleware"] == ["a.A", *own]


def test_all_of_the_sampling_is_pinned():
    given = ["top_p=0.9", "top_k=20", "stop=[END]", "additional_kwargs.presence_penalty=0.5"]
    cfg, _ = read_arguments(documented() + [f"generator.sampling_params.{each}" for each in given])
    assert pin_of(vars(cfg.generator.sampling_params)) == {
        "temperature": 1.0,
        "top_p": 0.9,
        "top_k": 20,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "stop": ["END"],
        "presence_penalty": 0.5,
    }


def test_the_gateways_render_as_vllm_does_and_their_keys_stay_out_of_skyrls_log():
    given = [f"{VLLM}.default_chat_template_kwargs.enable_thinking=false"]
    given += [f"{VLLM}.chat_template=/templates/qwen.jinja", "rollfit.serve.api_key=secret-value"]
    cfg, options = read_arguments(documented() + given)
    assert options.serve == {
        "trust_remote_code": True,
        "chat_template_kwargs": {"enable_thinking": False},
        "chat_template": "/templates/qwen.jinja",
        "api_key": "secret-value",
    }
    assert "secret-value" not in get_config_as_yaml_str(cfg)


def test_skyrls_own_template_reaches_the_servers_and_the_gateways():
    given = ["chat_template.source=file", "chat_template.name_or_path=/templates/qwen.jinja"]
    given += ["chat_template_kwargs.enable_thinking=false"]
    cfg, options = read_arguments(documented() + [f"generator.{each}" for each in given])
    engine = cfg.generator.inference_engine.engine_init_kwargs
    assert engine["chat_template"] == options.serve["chat_template"] == "/templates/qwen.jinja"
    assert engine["default_chat_template_kwargs"] == {"enable_thinking": False}
    assert options.serve["chat_template_kwargs"] == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("settings", "max_calls", "batch"),
    [
        ("", 1000, {}),
        ("max_turns=1 zero_reward_on_non_stop=true", 1, {"cut_rollout_reward": 0}),
        (
            "apply_overlong_filtering=true step_wise_trajectories=false",
            1000,
            {"cut_rollouts": "mask"},
        ),
        (
            "apply_overlong_filtering=true step_wise_trajectories=true",
            1000,
            {"cut_replies": "mask"},
        ),
    ],
)
def test_the_limits_of_skyrls_generator_become_options(settings, max_calls, batch):
    cfg, options = read_arguments(documented() + [f"generator.{each}" for each in settings.split()])
    assert (options.max_calls, options.batch) == (max_calls, batch)
    assert cfg.generator.step_wise_trajectories


def test_the_users_own_options_come_before_those_limits():
    given = ["generator.max_turns=1", "generator.zero_reward_on_non_stop=true"]
    given += ["rollfit.max_calls=20", "rollfit.batch.cut_rollout_reward=-1"]
    _, options = read_arguments(documented() + given)
    assert (options.max_calls, options.batch) == (20, {"cut_rollout_reward": -1})


def test_evaluation_keeps_the_cap_of_training_when_its_sampling_is_set():
    cfg, _ = read_arguments([*documented(), "generator.eval_sampling_params.temperature=0.5"])
    assert cfg.generator.eval_sampling_params.max_generate_length == 2048


@pytest.mark.parametrize(
    ("settings", "raw_logprobs"),
    [
        ("policy_loss_type=dppo", None),
        ("policy_loss_type=regular", "keep"),
        ("policy_loss_type=regular off_policy_correction.tis_ratio_type=token", None),
        ("policy_loss_type=cispo cispo.cispo_anchor=rollout", None),
    ],
)
def test_raw_logprobs_mask_only_a_loss_that_uses_them(settings, raw_logprobs):
    given = [f"trainer.algorithm.{setting}" for setting in settings.split()]
    cfg, options = read_arguments(documented() + given)
    assert options.batch_options(job_of(cfg, [], 0)).raw_logprobs == raw_logprobs


@pytest.mark.parametrize(
    ("settings", "media"),
    [
        ("", "images"),
        ("generator.vision_language_generator=true", "images"),
        ("rollfit.batch.media=mask", "mask"),
        ("trainer.critic.model.path=critic trainer.algorithm.advantage_estimator=gae", None),
        ("trainer.ref.language_model_only=true", None),
    ],
)
def test_images_are_trained_only_if_each_model_takes_them(settings, media):
    cfg, options = read_arguments(documented() + settings.split())
    assert options.batch_options(job_of(cfg, [], 0)).media == media
