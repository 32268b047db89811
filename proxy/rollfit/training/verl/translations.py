"""Give the settings that only verl's own agent loops read to whatever does their job here.

The configuration is changed in place, before verl starts a server or a worker. What the user has
set in the new place stays. Nothing here imports verl, so `rollfit check` runs it too.
"""

from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from rollfit.training.verl.refusals import needs_the_bypass_loss

_VLLM = "actor_rollout_ref.rollout.engine_kwargs.vllm"
_SGLANG = "actor_rollout_ref.rollout.engine_kwargs.sglang"
_POLICY_LOSS = "actor_rollout_ref.actor.policy_loss"
_OVERLONG = "reward.reward_kwargs.overlong_buffer_cfg"
# Most published recipes have the older names. main_ppo accepts them, and then reads only the newer.
_NEWER_NAMES = {
    "custom_reward_function": "reward.custom_reward_function",
    "sandbox_fusion": "reward.sandbox_fusion",
    "reward_model.num_workers": "reward.num_workers",
    "reward_model.reward_kwargs": "reward.reward_kwargs",
    "reward_model.reward_manager": "reward.reward_manager.name",
    "reward_model.reward_loop_source": "reward.reward_manager.source",
    "reward_model.reward_loop_module_path": "reward.reward_manager.module.path",
    "reward_model.reward_loop_class_name": "reward.reward_manager.module.name",
    "reward_model.model.path": "reward.reward_model.model_path",
    **{
        f"reward_model.{name}": f"reward.reward_model.{name}"
        for name in ("enable", "enable_resource_pool", "n_gpus_per_node", "nnodes", "rollout")
    },
}


def translate(config: DictConfig) -> None:
    """A second call changes nothing."""
    for older, newer in _NEWER_NAMES.items():
        _move(config, older, newer)
    config.actor_rollout_ref.rollout.mode = "async"  # verl has no other now, and raises on "sync"
    _overlong_buffer(config)
    _turn_limits(config)
    _templates(config)
    _images(config)
    _routes(config)
    _bypass_mode(config)


def _move(config: DictConfig, older: str, newer: str) -> None:
    value = OmegaConf.select(config, older)
    if isinstance(value, DictConfig):
        for name in value:
            _move(config, f"{older}.{name}", f"{newer}.{name}")
    elif value is not None:
        OmegaConf.update(config, newer, value, force_add=True)
        OmegaConf.update(config, older, None)


def _overlong_buffer(config: DictConfig) -> None:
    """The samples take the penalty in place of verl's manager, so every reward has it, once.

    Otherwise an agent could escape it by crashing.
    """
    buffer = OmegaConf.select(config, _OVERLONG)
    if config.reward.reward_manager.name == "dapo" and buffer and buffer.get("enable"):
        limit = config.reward.reward_kwargs.get("max_resp_len") or config.data.max_response_length
        penalty = {
            "penalty_limit": limit,
            "penalty_tokens": buffer.get("len"),
            "penalty_factor": buffer.get("penalty_factor"),
        }
        _offer(config, "rollfit.batch", penalty)
        buffer.enable = False


def _turn_limits(config: DictConfig) -> None:
    """verl's loop asks the model once more after the last user turn."""
    multi_turn = config.actor_rollout_ref.rollout.multi_turn
    limits = [
        multi_turn.max_assistant_turns,
        multi_turn.max_user_turns and multi_turn.max_user_turns + 1,
    ]
    _offer(config, "rollfit", {"max_calls": min(filter(None, limits), default=None)})


def _templates(config: DictConfig) -> None:
    """verl renders its own prompts, so it tells its servers nothing of how."""
    model = config.actor_rollout_ref.model
    settings = {
        "tokenizer": model.tokenizer_path if model.tokenizer_path != model.path else None,
        "default_chat_template_kwargs": config.data.apply_chat_template_kwargs or None,
    }
    if config.actor_rollout_ref.rollout.get("name") == "sglang":
        config.actor_rollout_ref.rollout.skip_tokenizer_init = False  # or it could read no chat
        settings["tokenizer_path"] = settings.pop("tokenizer")
        _offer(config, _SGLANG, settings)
        return
    if model.custom_chat_template:
        # That endpoint is where the gateways find a template that is in no file.
        settings["chat_template"] = model.custom_chat_template
        settings["enable_tokenizer_info_endpoint"] = True
    _offer(config, _VLLM, settings)


def _images(config: DictConfig) -> None:
    """verl sends its processor's arguments with each of its own calls, and an agent sends none."""
    if config.actor_rollout_ref.rollout.get("name") != "vllm":
        return
    if trainers := config.data.get("mm_processor_kwargs"):
        _offer(config, _VLLM, {"mm_processor_kwargs": trainers})
    elif servers := OmegaConf.select(config, f"{_VLLM}.mm_processor_kwargs"):
        OmegaConf.update(config, "data.mm_processor_kwargs", servers, force_add=True)


def _routes(config: DictConfig) -> None:
    """R3 replays the routes of the servers, which verl starts with vLLM's flag only if told to."""
    actor = config.actor_rollout_ref.actor
    if OmegaConf.select(actor, f"{actor.strategy}.router_replay.mode") == "R3":
        config.actor_rollout_ref.rollout.enable_rollout_routing_replay = True


def _bypass_mode(config: DictConfig) -> None:
    """In this mode only a loss of that name corrects anything, and main_ppo does not choose it."""
    correction = config.algorithm.get("rollout_correction") or {}
    policy_loss = OmegaConf.select(config, _POLICY_LOSS)
    if needs_the_bypass_loss(config) and policy_loss.loss_mode == "vanilla":
        policy_loss.loss_mode = "bypass_mode"
    if correction.get("bypass_mode") and policy_loss.loss_mode == "bypass_mode":
        _offer(config, _POLICY_LOSS, {"rollout_correction": correction})


def _offer(config: DictConfig, section: str, settings: Mapping[str, Any]) -> None:
    """Set those of the section's settings that are not set yet."""
    for name, value in settings.items():
        if value is not None and OmegaConf.select(config, f"{section}.{name}") is None:
            OmegaConf.update(config, f"{section}.{name}", value, force_add=True)
