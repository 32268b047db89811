"""Set-ups of SkyRL that would train wrongly, or not at all, each with its remedy.

A setting that is refused whatever its value is in the table in settings.py instead.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from rollfit.core.sampling import checked_pin
from rollfit.core.wire import Json
from rollfit.training.plugin import PluginOptions
from rollfit.training.plugin.findings import Refusal

_ENTRY_POINT = "rollfit.training.skyrl"
_ALGORITHM = "trainer.algorithm"
_VLLM = "generator.inference_engine.engine_init_kwargs"
_PINNED = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "stop")

ESTIMATORS_BY_GROUP = ("grpo", "rloo", "maxrl")
_ESTIMATORS = (*ESTIMATORS_BY_GROUP, "gae", "reinforce++")


def refusals(cfg: DictConfig, options: PluginOptions) -> Iterator[Refusal]:
    if cfg.trainer.get("override_entrypoint") != _ENTRY_POINT:
        yield (
            "trainer.override_entrypoint",
            f"SkyRL would play its own environments. Set it to {_ENTRY_POINT}.",
        )
    yield from _of_the_algorithm(cfg)
    yield from _of_the_sampling(cfg)
    yield from _of_the_servers(cfg, options)


def pin_of(sampling_params: Mapping[str, Any]) -> Json:
    named = {name: sampling_params[name] for name in _PINNED}
    return (sampling_params["additional_kwargs"] or {}) | named


def _of_the_algorithm(cfg: DictConfig) -> Iterator[Refusal]:
    algorithm = cfg.trainer.algorithm
    if algorithm.advantage_estimator not in _ESTIMATORS:
        yield (
            f"{_ALGORITHM}.advantage_estimator",
            f"SkyRL's own entry point has no other estimators than {', '.join(_ESTIMATORS)}.",
        )
    if algorithm.advantage_estimator == "rloo" and cfg.generator.n_samples_per_prompt < 2:
        yield (
            "generator.n_samples_per_prompt",
            "Under rloo a group of one has no advantage. Set it to 2 or more.",
        )
    if algorithm.dynamic_sampling.type not in (None, "filter"):
        yield (
            f"{_ALGORITHM}.dynamic_sampling.type",
            "SkyRL itself stops on a batch in which one group has replaced another. Use filter.",
        )
    if algorithm.loss_reduction == "token_mean_legacy":
        yield (
            f"{_ALGORITHM}.loss_reduction",
            "token_mean_legacy needs one row for each rollout. Use token_mean.",
        )


def _of_the_sampling(cfg: DictConfig) -> Iterator[Refusal]:
    generator = cfg.generator
    for name in ("sampling_params", "eval_sampling_params"):
        try:
            checked_pin(pin_of(OmegaConf.to_container(generator[name])))
        except ValueError as error:
            yield f"generator.{name}", f"It cannot be pinned for the agent's calls: {error}."
    cap = generator.sampling_params.max_generate_length
    if generator.eval_sampling_params.max_generate_length not in (None, cap):
        yield (
            "generator.eval_sampling_params.max_generate_length",
            f"Evaluation has the cap of training, which is {cap}. Leave it out.",
        )


def _of_the_servers(cfg: DictConfig, options: PluginOptions) -> Iterator[Refusal]:
    generator = cfg.generator
    engine = generator.inference_engine
    template = generator.chat_template
    if engine.external_proxy_url or engine.external_server_urls:
        # A first call checks the rest of how such servers were started.
        if template.name_or_path:
            yield "generator.chat_template", _for_your_servers("--chat-template")
        if generator.chat_template_kwargs:
            remedy = _for_your_servers("--default-chat-template-kwargs")
            yield "generator.chat_template_kwargs", remedy
        return
    if template.name_or_path and template.source != "file":
        yield (
            "generator.chat_template",
            "vLLM does not have SkyRL's named templates. Put it in a file, and set "
            "generator.chat_template.source=file and name_or_path=FILE.",
        )
    given = engine.engine_init_kwargs
    has_tool_parser = given.get("enable_auto_tool_choice") and given.get("tool_call_parser")
    if options.tools and not has_tool_parser:
        yield (
            f"{_VLLM}.tool_call_parser",
            f"vLLM would refuse every call with tools. Set {_VLLM}.enable_auto_tool_choice=true "
            f"and {_VLLM}.tool_call_parser to your model's, such as hermes. If your agent sends no "
            "tools, set rollfit.tools=false.",
        )


def _for_your_servers(flag: str) -> str:
    return (
        f"It does not reach servers that you start. Give those {flag}, and the same to the "
        f"gateways in {_VLLM}. Then leave it out."
    )
