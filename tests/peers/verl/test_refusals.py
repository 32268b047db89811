"""Set-ups that would train wrongly, in verl's own configuration, refused before a model loads."""

import re

import pytest
from verl.trainer.ppo.v1 import get_trainer_cls

from rollfit.core.errors import ConfigError
from rollfit.training import verl as public
from rollfit.training.verl.check import composed
from rollfit.training.verl.config import checked_options, job_of
from tests.peers.verl.launch import documented

MODEL = "actor_rollout_ref.model"
ROLLOUT = "actor_rollout_ref.rollout"
VLLM = f"{ROLLOUT}.engine_kwargs.vllm"
RAW_LOGPROBS = f"{ROLLOUT}.logprobs_mode=raw_logprobs {ROLLOUT}.temperature=0.7"
NO_LOGPROBS = f"+rollfit.batch.logprobs=false {ROLLOUT}.calculate_log_probs=false"
CORRECTION = "algorithm.rollout_correction"
GSPO = "actor_rollout_ref.actor.policy_loss.loss_mode=gspo"
# What is wrong, and overrides that mend it. The error names the first of those.
MENDED = {
    f"~{VLLM}.tool_call_parser": "+rollfit.tools=false",
    f"{VLLM}.enable_auto_tool_choice=false": f"{VLLM}.enable_auto_tool_choice=true",
    "algorithm.adv_estimator=remax": "algorithm.adv_estimator=rloo",
    "algorithm.adv_estimator=gdpo": "algorithm.adv_estimator=grpo",
    "algorithm.adv_estimator=optimal_token_baseline": "algorithm.adv_estimator=opo",
    "algorithm.use_pf_ppo=true": "algorithm.use_pf_ppo=false",
    "+rollfit.batch.equal_rewards=leave_out": "rollfit.batch.equal_rewards=keep",
    f"{ROLLOUT}.n=1": f"{ROLLOUT}.n=2",
    f"{ROLLOUT}.name=trtllm": f"{ROLLOUT}.name=vllm",
    f"{ROLLOUT}.disaggregation.enabled=true": f"{ROLLOUT}.disaggregation.enabled=false",
    f"+data.mm_processor_kwargs.max_pixels=9 +{VLLM}.mm_processor_kwargs.max_pixels=8": (
        "data.mm_processor_kwargs={max_pixels:8}"
    ),
    f"{RAW_LOGPROBS} algorithm.rollout_correction.rollout_is=token": (
        f"{ROLLOUT}.logprobs_mode=processed_logprobs"
    ),
    "+rollfit.batch.logprobs=false": f"{ROLLOUT}.calculate_log_probs=false",
    f"{NO_LOGPROBS} {CORRECTION}.rollout_is=token": "rollfit.batch.logprobs=true",
    f"{GSPO} {CORRECTION}.bypass_mode=true {CORRECTION}.rollout_rs=token_k1": (
        f"{CORRECTION}.bypass_mode=false"
    ),
    "reward.reward_model.enable=true": "reward.reward_model.enable_resource_pool=true",
    "reward_model.enable=true": "reward_model.enable_resource_pool=true",
    f"{ROLLOUT}.ignore_eos=true": f"{ROLLOUT}.ignore_eos=false",
    "skip.rollout_tq.enable=true": "skip.rollout_tq.enable=false",
    "~rollfit.failure_reward": "+rollfit.failure_reward=null",
}


def config(overrides=""):
    return composed(documented()[1] + overrides.split())


def start(overrides):
    """As main_ppo does. The trainer makes its sampler, and loads nothing yet."""
    composed = config(overrides)
    return get_trainer_cls(composed.trainer.v1.trainer_mode)(config=composed)


@pytest.mark.parametrize(("wrong", "remedy"), MENDED.items())
def test_a_wrong_set_up_is_refused_with_a_remedy_that_works(wrong, remedy):
    setting = remedy.lstrip("+").removeprefix("rollfit.").split("=")[0]
    with pytest.raises(ConfigError, match=re.escape(setting)):
        start(wrong)
    assert isinstance(start(f"{wrong} {remedy}").replay_buffer, public.Sampler)


@pytest.mark.parametrize(
    ("wrong", "remedy"),
    [
        ("trainer.use_v1=false", "trainer.use_v1=true"),
        ("~hydra.callbacks.rollfit", "hydra.callbacks.rollfit"),
    ],
)
def test_where_verl_makes_no_sampler_the_manager_refuses(wrong, remedy):
    with pytest.raises(ConfigError, match=remedy):
        public.Manager.create(config=config(wrong), llm_client=None)


@pytest.mark.parametrize(
    "place",
    [
        "rollfit.serve.api_key",
        "rollfit.serve.admin-key",
        "rollfit.serve.upstream_key",
        "ray_kwargs.ray_init.runtime_env.env_vars.ROLLFIT_ADMIN_KEY",
    ],
)
def test_a_key_in_the_configuration_is_refused_since_verl_logs_it(place):
    with pytest.raises(ConfigError, match=r"export ROLLFIT_\w+_KEY") as refusal:
        start(f"+{place}=canary")
    assert "canary" not in str(refusal.value)


def test_a_filter_with_no_metric_is_refused_as_by_verl_alone():
    with pytest.raises(ValueError, match="metric must be set"):
        start("algorithm.filter_groups.enable=true algorithm.filter_groups.metric=null")


def test_one_error_names_every_problem():
    wrong = (
        f"algorithm.adv_estimator=remax {MODEL}.lora_rank=8 trainer.v1.trainer_mode=separate_async"
    )
    with pytest.raises(ConfigError, match=r"(?s)adv_estimator to one of.*lora.merge=true"):
        checked_options(config(wrong))


@pytest.mark.parametrize("signal", ["algorithm.adv_estimator=gae", "distillation.enabled=true"])
def test_groups_of_one_are_accepted_where_they_give_a_signal(signal):
    checked_options(config(f"{ROLLOUT}.n=1 {signal}"))


def test_started_gateways_render_prompts_as_vllm_does():
    overrides = f"+{VLLM}.chat_template=/file.jinja +{VLLM}.default_chat_template_kwargs={{a:1}}"
    serve = checked_options(config(overrides)).serve
    assert (serve["chat_template"], serve["chat_template_kwargs"]) == ("/file.jinja", {"a": 1})


@pytest.mark.parametrize(
    ("overrides", "raw_logprobs", "normalize_std"),
    [
        (RAW_LOGPROBS, "keep", True),
        ("algorithm.rollout_correction.bypass_mode=true", None, True),
        ("algorithm.norm_adv_by_std_in_grpo=false", "keep", False),
    ],
)
def test_the_batch_options_follow_verls_loss(overrides, raw_logprobs, normalize_std):
    composed = config(overrides)
    options = checked_options(composed).batch_options(job_of(composed, "policy", []))
    assert (options.raw_logprobs, options.normalize_std) == (raw_logprobs, normalize_std)
