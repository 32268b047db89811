"""The settings that would train wrongly, or be ignored, which are refused before a GPU is taken."""

from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from skyrl.train.config import SkyRLTrainConfig

from rollfit.core.errors import ConfigError
from rollfit.core.sampling import checked_pin
from rollfit.training.plugin import PluginOptions
from rollfit.training.skyrl.config import pin_of

_ENGINE = "generator.inference_engine"
_VLLM = f"{_ENGINE}.engine_init_kwargs"
_EQUAL_REWARDS = "rollfit.batch.equal_rewards=leave_out masks groups whose rewards are all equal."
_AGENTS_STOP = "The agent's own `stop` reaches the server, so set it there."


class _Unsupported(NamedTuple):
    key: str
    why: str
    instead: str = ""


_UNSUPPORTED = (
    _Unsupported(
        "trainer.algorithm.dynamic_sampling.type",
        "takes each row for a rollout, and would cut rollouts apart",
        _EQUAL_REWARDS,
    ),
    _Unsupported(
        "trainer.algorithm.zero_variance_filter",
        "overlooks the reward of an overflow or a crash that has no token with loss",
        _EQUAL_REWARDS,
    ),
    _Unsupported(
        "trainer.algorithm.use_kl_in_reward",
        "would count only a rollout's last row",
        "Use trainer.algorithm.use_kl_loss=true.",
    ),
    _Unsupported(
        "trainer.fully_async.simulate_training", "builds no model, so there is nothing to train"
    ),
    _Unsupported(
        "generator.apply_overlong_filtering",
        "is applied only by SkyRL's own generator",
        "Use rollfit.batch.cut_replies=mask.",
    ),
    _Unsupported(
        "generator.zero_reward_on_non_stop",
        "is applied only by SkyRL's own generator",
        "Use rollfit.batch.cut_replies=penalize, or look at finish_reason in play.",
    ),
    _Unsupported(
        "generator.chat_template.name_or_path",
        "would not reach vLLM, which renders the agent's prompts",
        f"Use {_VLLM}.chat_template=FILE.",
    ),
    _Unsupported(
        "generator.chat_template_kwargs",
        "would not reach vLLM, which renders the agent's prompts",
        f"Use {_VLLM}.default_chat_template_kwargs.",
    ),
    _Unsupported("generator.sampling_params.stop", "would be ignored", _AGENTS_STOP),
    _Unsupported("generator.eval_sampling_params.stop", "would be ignored", _AGENTS_STOP),
    _Unsupported("generator.vision_language_generator", "needs images, and rows hold ids only"),
    _Unsupported(
        f"{_ENGINE}.enable_return_routed_experts", "needs each token's experts, which rows lack"
    ),
    _Unsupported(
        f"{_ENGINE}.enable_return_sample_support_set",
        "needs each token's candidates, which rows lack",
    ),
    _Unsupported(
        f"{_ENGINE}.enable_pd", "needs SkyRL's router, and the gateways call the servers directly"
    ),
)


def check_config(cfg: SkyRLTrainConfig, options: PluginOptions) -> None:
    """Names every problem at once, since each start of a trainer is slow."""
    if problems := list(_problems(cfg, options)):
        listed = "".join(f"\n- {problem}" for problem in problems)
        raise ConfigError(f"rollfit cannot train with this configuration of SkyRL:{listed}")


def _problems(cfg: SkyRLTrainConfig, options: PluginOptions) -> Iterator[str]:
    if not cfg.generator.step_wise_trajectories:
        yield (
            "generator.step_wise_trajectories=false allows a rollout one row, and an agent's turns "
            "may need several. Leave it out."
        )
    for key, why, instead in _UNSUPPORTED:
        if attrgetter(key)(cfg):
            yield f"{key} {why}. Leave it out. {instead}".strip()
    for name in ("sampling_params", "eval_sampling_params"):
        try:
            checked_pin(pin_of(getattr(cfg.generator, name)))
        except ValueError as error:
            yield f"generator.{name} cannot be pinned for the agent's calls: {error}."
    cap = cfg.generator.sampling_params.max_generate_length
    if cfg.generator.eval_sampling_params.max_generate_length != cap:
        yield (
            "generator.eval_sampling_params.max_generate_length would be ignored, since evaluation "
            f"has the cap of training, which is {cap}. Leave it out."
        )
    if options.tools and _lacks_tool_parser(cfg):
        yield (
            f"vLLM has no tool parser. Set {_VLLM}.enable_auto_tool_choice=true and "
            f"{_VLLM}.tool_call_parser to your model's, such as hermes. If your agent sends no "
            "tools, set rollfit.tools=false."
        )


def _lacks_tool_parser(cfg: SkyRLTrainConfig) -> bool:
    """Only servers that SkyRL starts can be judged here. A first call checks the others."""
    engine = cfg.generator.inference_engine
    if engine.external_proxy_url or engine.external_server_urls:
        return False
    given = engine.engine_init_kwargs
    return not (given.get("enable_auto_tool_choice") and given.get("tool_call_parser"))
