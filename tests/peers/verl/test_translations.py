"""Settings that only verl's own agent loops read, as they reach whatever does their job here."""

import asyncio

import pytest
import torch
from omegaconf import OmegaConf
from verl import DataProto
from verl.experimental.reward_loop import migrate_legacy_reward_impl
from verl.trainer.ppo.reward import load_reward_manager
from verl.utils.config import omega_conf_to_dataclass

from rollfit.training.samples import samples
from rollfit.training.verl.config import checked_options, job_of
from rollfit.training.verl.rows import training_row
from rollfit.training.verl.translations import translate
from tests.peers.verl.in_memory import config
from tests.peers.verl.test_refusals import MODEL, ROLLOUT, VLLM
from tests.training.records import call, rollout

BUFFER = "reward.reward_kwargs.overlong_buffer_cfg"
DAPO = f"""
    reward.reward_manager.name=dapo data.max_response_length=16 reward.reward_kwargs.max_resp_len=12
    {BUFFER}.enable=true {BUFFER}.len=4 {BUFFER}.penalty_factor=0.5 {BUFFER}.log=false
"""


def test_the_rewards_older_names_move_as_in_verls_other_entry_point():
    older = """
        custom_reward_function.path=score.py custom_reward_function.name=score
        sandbox_fusion.url=http://127.0.0.1:1 reward_model.num_workers=3
        reward_model.reward_manager=prime reward_model.reward_kwargs.depth.of=2
        reward_model.enable=true reward_model.enable_resource_pool=true reward_model.nnodes=2
        reward_model.model.path=judge reward_model.rollout.name=vllm
        sandbox_fusion.max_concurrent=2 sandbox_fusion.memory_limit_mb=9
    """
    translated = config(older)
    translate(translated)
    ours, verls = (
        OmegaConf.to_container(each.reward)
        for each in (translated, migrate_legacy_reward_impl(config(older)))
    )
    del ours["sandbox_fusion"]["_target_"]
    assert ours == verls


def verls_reward(composed, tokens):
    """From its own manager, for a response that its function gives a score of 1."""

    class Tokenizer:
        def decode(self, ids, **_):
            return "text"

    async def score():
        manager = load_reward_manager(composed, Tokenizer())
        manager.compute_score = lambda **_: 1.0
        ids = torch.ones(1, tokens, dtype=torch.long)
        task = {"data_source": ["any"], "reward_model": [{"ground_truth": ""}]}
        data = DataProto.from_dict({"responses": ids, "attention_mask": ids}, task)
        return await manager.run_single(data)

    return float(asyncio.run(score())["reward_score"])


@pytest.mark.parametrize("tokens", [1, 8, 9, 12, 16])
def test_the_overlong_buffer_is_verls_penalty_and_is_taken_once(tokens):
    composed = config(DAPO)
    expected = verls_reward(composed, tokens)
    for _ in range(2):  # by the sampler, and by the manager
        options = checked_options(composed).batch_options(job_of(composed, None, []))
    (sample,) = samples([rollout(verls_reward(composed, tokens), call([1], [2] * tokens))], options)
    assert sample.reward == pytest.approx(expected)
    assert (expected < 1) == (tokens > 8)


@pytest.mark.parametrize(("scores", "acc"), [({}, 1.0), ({"acc": 0.0}, 0.0)])
def test_dapos_filter_has_its_acc_from_a_play_that_returns_only_a_reward(scores, acc):
    composed = config(DAPO)
    options = checked_options(composed).batch_options(job_of(composed, None, []))
    played = rollout(1.0, call([1], [2] * 12))
    played.scores.update(scores)
    (sample,) = samples([played], options)
    row = training_row(sample, 1, 0, "acc")
    assert (row.reward_score, row.extra_fields["reward_extra_info"]) == (0.5, {"acc": acc})


@pytest.mark.parametrize(
    ("limits", "max_calls"),
    [
        ("", 1000),
        ("max_assistant_turns=8", 8),
        ("max_user_turns=3", 4),
        ("max_assistant_turns=8 max_user_turns=8", 8),
    ],
)
def test_turn_limits_become_the_limit_on_calls(limits, max_calls):
    overrides = " ".join(f"{ROLLOUT}.multi_turn.{limit}" for limit in limits.split())
    assert checked_options(config(overrides)).max_calls == max_calls
    assert checked_options(config(f"{overrides} rollfit.max_calls=20")).max_calls == 20


def test_template_settings_reach_vllm_and_the_gateways():
    composed = config(f"{MODEL}.tokenizer_path=other data.apply_chat_template_kwargs.effort=low")
    composed.actor_rollout_ref.model.custom_chat_template = "{{ messages }}"
    serve = checked_options(composed).serve
    engine = OmegaConf.select(composed, VLLM)
    assert (engine.chat_template, engine.enable_tokenizer_info_endpoint) == ("{{ messages }}", True)
    assert engine.default_chat_template_kwargs == serve["chat_template_kwargs"] == {"effort": "low"}
    assert engine.tokenizer == job_of(composed, "policy", []).tokenizer == "other"


@pytest.mark.parametrize("section", ["data", VLLM])
def test_the_servers_and_the_trainer_get_the_same_settings_for_images(section):
    composed = config(f"{section}.mm_processor_kwargs.max_pixels=4096")
    checked_options(composed)
    engine = OmegaConf.select(composed, VLLM)
    assert composed.data.mm_processor_kwargs == engine.mm_processor_kwargs == {"max_pixels": 4096}


@pytest.mark.parametrize("loss_mode", ["vanilla", "bypass_mode"])
def test_bypass_mode_gets_the_loss_that_applies_its_correction(loss_mode):
    correction = "algorithm.rollout_correction"
    composed = config(
        f"{correction}.bypass_mode=true {correction}.loss_type=reinforce "
        f"{correction}.rollout_is=sequence actor_rollout_ref.actor.use_dynamic_bsz=true "
        f"actor_rollout_ref.actor.policy_loss.loss_mode={loss_mode}"
    )
    checked_options(composed)
    loss = omega_conf_to_dataclass(composed.actor_rollout_ref.actor).policy_loss
    assert loss.loss_mode == "bypass_mode"
    assert loss.rollout_correction.get("rollout_is") == "sequence"
    assert loss.rollout_correction.get("loss_type") == "reinforce"
