"""What a plug-in is given: the user's options, and the job that its trainer describes."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from rollfit.core.errors import ConfigError
from rollfit.training.options import BatchOptions
from rollfit.training.plugin.plays import load_play
from rollfit.training.plugin.sandboxes import public_root

# The option `batch` cannot set these. They come from the trainer, or have an option of their own.
_BATCH_FIXED = {"max_prompt_tokens", "max_response_tokens", "pad_token_id", "model"}
_BATCH_FIXED |= {"failure_reward", "normalize_std", "ranks", "micro_batch_size", "weight_version"}
_BATCH_FREE = sorted({field.name for field in fields(BatchOptions)} - _BATCH_FIXED)
_REQUIRED = {
    "play": "Set play to your agent, such as my_agent.py:play or my_package.agent:play.",
    "failure_reward": "Set failure_reward to the reward of a rollout whose agent raises, usually "
    "your lowest, so that the policy cannot escape a low reward by crashing its agent. None (null) "
    "leaves such a rollout out of its group.",
}
# vLLM's arguments that change a prompt, and the gateway's flag for each.
_RENDERING_FLAGS = {
    "chat_template_content_format": "chat_template_content_format",
    "default_chat_template_kwargs": "chat_template_kwargs",
    "media_io_kwargs": "media_io_kwargs",
    "trust_remote_code": "trust_remote_code",
}


@dataclass(frozen=True, kw_only=True)
class Job:
    """What a plug-in reads from its trainer's configuration."""

    run: str  # the trainer's name for the job
    model: str  # as the servers list it
    upstreams: tuple[str, ...]  # empty leaves running gateways with the servers that they have
    tokenizer: str | None = None
    window: int | None = None
    # The caps of one call.
    max_prompt_tokens: int | None = None
    max_response_tokens: int | None = None
    # The widths of one row. A merged row's response holds all its later turns.
    prompt_width: int
    response_width: int
    pad_token_id: int = 0
    normalize_std: bool = True  # its advantages are divided by their group's spread
    uses_logprobs: bool = True  # the server's enter its loss
    takes_images: bool = True  # it gives the model `row.images`
    replays_routes: bool = False  # it needs `row.routed_experts`


_ANY_JOB = Job(run="any", model="any", upstreams=(), prompt_width=1, response_width=1)


class PluginOptions(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a user sets, in the same words under every trainer. See docs/plug-ins.md."""

    play: Any  # a name is kept as it is, so that each process that plays loads it
    failure_reward: float | None
    run: str | None = None
    gateways: str | tuple[str, ...] | None = None
    store_dir: str | None = None
    serve: dict[str, Any] = {}
    batch: dict[str, Any] = {}
    timeout: Annotated[float, Meta(gt=0)] | None = None
    concurrency: Annotated[int, Meta(ge=1)] = 256
    retries: Annotated[int, Meta(ge=0)] = 2
    max_calls: Annotated[int, Meta(ge=1)] | None = 1000
    max_sampled_tokens: Annotated[int, Meta(ge=1)] | None = None
    host: Annotated[str, Meta(min_length=1)] | None = None
    public_url: str | None = None
    tools: bool = True

    @classmethod
    def load(cls, given: Mapping[str, Any]) -> Self:
        """Raises ConfigError for every mistake that can be found before a server is up."""
        known = cls.__struct_fields__
        if unknown := given.keys() - set(known):
            raise ConfigError(
                f"rollfit has no option {min(unknown)!r}. It has: {', '.join(known)}."
            )
        for name, remedy in _REQUIRED.items():
            if name not in given:
                raise ConfigError(remedy)
        plain = dict(given)
        if plain.get("store_dir") is not None:
            plain["store_dir"] = str(plain["store_dir"])
        try:
            options = msgspec.convert(plain, cls, strict=False)
        except msgspec.ValidationError as error:
            raise ConfigError(f"One of rollfit's options is wrong: {error}.") from None
        options._check()
        serve = {name.lstrip("-").replace("-", "_"): v for name, v in options.serve.items()}
        return replace(options, serve=serve)

    def batch_options(self, job: Job) -> BatchOptions:
        batch = self.batch
        if not job.uses_logprobs:
            batch = {"raw_logprobs": "keep"} | batch
        if job.takes_images and batch.get("media") is None:
            batch = batch | {"media": "images"}
        return BatchOptions(
            max_prompt_tokens=job.prompt_width,
            max_response_tokens=job.response_width,
            pad_token_id=job.pad_token_id,
            model=job.model,
            failure_reward=self.failure_reward,
            normalize_std=job.normalize_std,
            **batch,
        )

    def _check(self) -> None:
        for name in ("serve", "host"):
            if self.gateways is not None and getattr(self, name):
                raise ConfigError(
                    f"{name} has no effect on gateways that are running already. Give those their "
                    "flags, or leave out gateways."
                )
        if self.public_url is not None:
            public_root(self.public_url, "http://127.0.0.1:1")
        if refused := self.batch.keys() - set(_BATCH_FREE):
            raise ConfigError(
                f"batch cannot set {min(refused)!r}. The trainer's configuration gives the widths, "
                f"the model and the advantages. It can set: {', '.join(_BATCH_FREE)}."
            )
        if self.batch.get("media") not in (None, "mask"):
            raise ConfigError(
                'batch can set media only to "mask", or a turn might be trained without what it '
                "saw. Leave it out, and images are trained wherever the trainer takes them: under "
                "verl, TRL's EveryRowTrainer, and SkyRL with no critic and no language_model_only."
            )
        self.batch_options(_ANY_JOB)
        load_play(self.play)

    def __repr__(self) -> str:
        return f"PluginOptions(play={self.play!r}, ...)"  # `serve` may hold keys


def rendering_as_vllm(options: PluginOptions, arguments: Mapping[str, Any]) -> PluginOptions:
    """Add the gateway flags that render prompts as a vLLM started with `arguments` does.

    A flag that the user has set stays.
    """
    if options.gateways is not None:
        return options
    flags = {flag: arguments[name] for name, flag in _RENDERING_FLAGS.items() if name in arguments}
    template = arguments.get("chat_template")
    # vLLM also takes the template itself. The gateway then finds that its counts differ, and has
    # the server count.
    if template and "{" not in template:
        flags["chat_template"] = str(Path(template).absolute())
    return replace(options, serve=flags | options.serve)
