"""Every setting of the gateway. Each field is a flag and a ROLLFIT_ environment variable."""

import ipaddress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec
from pydantic import Field, SecretStr, ValidationError, field_validator, model_validator
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

from rollfit import environment
from rollfit.core.address import base_url
from rollfit.core.errors import ConfigError
from rollfit.core.profiles import PROFILES, ProfileName, Setup
from rollfit.core.record import WHITE, Colour
from rollfit.core.sampling import checked_pin
from rollfit.core.wire import loads
from rollfit.fitting.budget import Budget, default_min_reply
from rollfit.fitting.fit import Truncate
from rollfit.fitting.texts import FLOOR

_MOST_TOKENS = 1 << 26


def _optional(description: str, least: int = 1, most: int = _MOST_TOKENS) -> Any:
    return Field(None, ge=least, le=most, description=description)


def _text(description: str) -> Any:
    return Field(None, description=description)


class _Variables(EnvSettingsSource):
    """A variable's line end is left out, and one that is then empty counts as unset."""

    def get_field_value(self, field: FieldInfo, field_name: str) -> tuple[Any, str, bool]:
        value, key, is_complex = super().get_field_value(field, field_name)
        return environment.without_line_end(value or "") or None, key, is_complex


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="ROLLFIT_", frozen=True)

    upstream: Annotated[list[str], NoDecode] = Field(
        ["http://127.0.0.1:8000"], min_length=1, description="the server's URL; repeat for replicas"
    )
    engine: Literal["auto", "vllm", "sglang"] = Field(
        "auto", description="what the server is, where a router in front hides that"
    )
    host: str = Field("127.0.0.1", description="address to listen on")
    port: int = Field(8100, ge=0, le=65535, description="port to listen on")

    tokenizer: str | None = _text("hub id or folder (default: the server's model)")
    chat_template: Path | None = _text("the file that the server got as --chat-template")
    chat_template_kwargs: Annotated[dict[str, Any] | None, NoDecode] = _text(
        "the JSON that the server got as --default-chat-template-kwargs"
    )
    chat_template_content_format: Literal["auto", "string", "openai"] = Field(
        "auto", description="as given to vLLM"
    )
    media_io_kwargs: Annotated[dict[str, Any] | None, NoDecode] = _text("as given to vLLM")
    trust_remote_code: bool = Field(False, description="run the tokenizer's own code")

    max_model_len: int | None = _optional("the window (default: the server's)", least=2)
    max_prompt_tokens: int | None = _optional("the trainer's cap on a prompt")
    max_response_tokens: int | None = _optional("the trainer's cap on a reply")
    min_response_tokens: int | None = _optional(
        "cut the prompt rather than leave a reply less (default: 256, or an eighth of the window)"
    )
    max_observation_tokens: int | None = _optional("cap on each tool result", least=FLOOR)
    user_observations: bool = Field(
        False, description="that cap is also for user messages, where there are no tool messages"
    )
    max_images: int | None = _optional("the most images in a prompt (default: the server's limit)")
    truncate: Truncate | None = Field(
        None,
        description="what may be cut; history spares the task (default: all, and history under "
        "Agent Lightning)",
    )

    sampling: Annotated[dict[str, Any] | None, NoDecode] = _text(
        'pin the sampling of training calls, such as {"temperature": 1.0}'
    )
    require_open: bool = Field(False, description="serve only rollouts that the trainer opened")
    token_in: bool | None = Field(
        None, description="extend the sampled ids of every rollout, or none (default: opened ones)"
    )
    keep_reasoning: bool = Field(
        False, description="token-in extends even where the template drops old reasoning"
    )
    routed_experts: bool = Field(
        False, description="record which experts each token of a training call was routed to"
    )
    lean_replies: bool = Field(
        False, description="give agents only the ids and logprobs that they asked for"
    )

    on_overflow: Literal["placeholder", "error", "compact"] = Field(
        "placeholder",
        description="the answer to a prompt that cannot fit; compact is the error, with no cuts",
    )
    on_bad_request: Literal["placeholder", "error"] = Field(
        "placeholder", description="the answer to any other 400 from upstream"
    )
    max_drop_rate: float = Field(
        0.5, ge=0, le=1, description="share of rollouts that opens the breaker; 1 turns it off"
    )
    on_breaker: Literal["error", "warn"] = Field(
        "error", description="whether an open breaker turns placeholders into errors"
    )
    trainer: Literal["auto", ProfileName] = Field(
        "auto", description="the shape of a placeholder's ids"
    )

    store: Path = Field(Path("rollfit.db"), description="the SQLite file for the records")
    store_text: bool = Field(False, description="also record each request as it was asked")
    max_store_bytes: int | None = _optional(
        "remove the oldest rollouts beyond this size", least=1 << 20, most=1 << 60
    )

    api_key: SecretStr | None = _text("the key that agents must send")
    allow_anyone: bool = Field(
        False, description="serve off loopback with neither --api-key nor --require-open"
    )
    upstream_key: SecretStr | None = _text("the key for upstream (default: pass on the agent's)")
    admin_key: SecretStr | None = _text("the key for /rollfit/ (default: one made for this user)")

    timeout: float | None = Field(None, gt=0, description="seconds that upstream gets per request")
    stall_timeout: float = Field(
        20, gt=0, le=1e9, description="seconds after which a client that stalls is let go"
    )
    long_pause: float = Field(
        300, gt=0, le=1e9, description="seconds after which a pause is warned about"
    )
    drain_timeout: float | None = Field(
        None, ge=0, le=1e9, description="seconds that calls get to end after SIGTERM"
    )
    max_body_bytes: int = Field(64 << 20, ge=1024, description="largest request body")
    max_in_flight: int = Field(8192, ge=1, description="most calls at once")
    otlp_endpoint: str | None = _text("send a span per call to this OTLP/HTTP receiver")

    @classmethod
    def settings_customise_sources(  # type: ignore[override]
        cls, settings_cls: type[BaseSettings], init_settings: Any, **_: Any
    ) -> tuple[Any, ...]:
        return init_settings, _Variables(settings_cls)

    @classmethod
    def load(cls, **flags: Any) -> Self:
        """Flags over the environment. Raises ConfigError with one line."""
        try:
            return cls(**flags)
        except ValidationError as errors:
            error = errors.errors()[0]
            problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
            if error["loc"]:
                name = str(error["loc"][0])
                source = flag(name) if name in flags else f"ROLLFIT_{name.upper()}"
                problem = f"{source} {problem}"
            raise ConfigError(f"{problem}.") from None

    def budget(self, stated_window: int | None, longest_prompt: int | None = None) -> Budget:
        """The limits of a call, from the flags and from what the model's server states."""
        window = min(filter(None, (stated_window, self.max_model_len)), default=None)
        min_reply = self.min_response_tokens
        if min_reply is None or (window and min_reply >= window):
            min_reply = default_min_reply(window)
        return Budget(
            window,
            min_reply,
            self.max_prompt_tokens,
            self.max_response_tokens,
            self.max_observation_tokens,
            user_observations=self.user_observations,
            compact=self.on_overflow == "compact",
            longest_prompt=longest_prompt,
            max_images=self.max_images,
        )

    @property
    def image_background(self) -> Colour:
        """What vLLM puts behind the transparent parts of an image."""
        return _background(self.media_io_kwargs or {})

    @property
    def on_loopback(self) -> bool:
        return is_loopback(self.host)

    @property
    def setup(self) -> Setup:
        return Setup(
            trainer=self.trainer,
            window=self.max_model_len,
            prompt_cap=self.max_prompt_tokens,
            answers_with_errors={self.on_overflow, self.on_bad_request} != {"placeholder"},
        )

    @field_validator("upstream", mode="before")
    @classmethod
    def _base_urls(cls, value: str | list[str]) -> list[str]:
        urls = ",".join([value] if isinstance(value, str) else value).split(",")
        return list(dict.fromkeys(base_url(url) for url in urls))

    @field_validator("port", mode="before")
    @classmethod
    def _not_a_service_link(cls, value: object) -> object:
        # Kubernetes sets ROLLFIT_PORT=tcp://... in every pod once a Service is named rollfit.
        return cls.model_fields["port"].default if str(value).startswith("tcp://") else value

    @field_validator("chat_template_kwargs", mode="before")
    @classmethod
    def _json_object(cls, value: object) -> object:
        try:
            return loads(value) if isinstance(value, str) else value
        except ValueError:
            raise ValueError('must be a JSON object, such as {"enable_thinking": false}') from None

    @field_validator("media_io_kwargs", mode="before")
    @classmethod
    def _known_decoding(cls, value: object) -> object:
        try:
            kwargs = loads(value) if isinstance(value, str) else value
            _background(kwargs or {})
        except (ValueError, msgspec.ValidationError) as error:
            example = '{"image": {"rgba_background_color": [0, 0, 0]}}'
            raise ValueError(f"must be JSON such as {example}: {error}") from None
        return kwargs

    @field_validator("sampling", mode="before")
    @classmethod
    def _pin(cls, value: object) -> object:
        if value is None:
            return None
        try:
            return checked_pin(loads(value) if isinstance(value, str) else value)
        except ValueError as error:
            raise ValueError(f'must be JSON such as {{"temperature": 1.0}}: {error}') from None

    @field_validator("api_key", "upstream_key", "admin_key", mode="before")
    @classmethod
    def _usable_key(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        key = value.strip()
        if not (key and key.isascii() and key.isprintable()):
            raise ValueError("must be printable ASCII, and not empty")
        return key

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        least, window = self.min_response_tokens or 0, self.max_model_len
        if window and least >= window:
            raise ValueError(
                f"--min-response-tokens {least} leaves no room for a prompt in a window of "
                f"{window}. Lower it, or raise --max-model-len"
            )
        if self.routed_experts and self.engine == "sglang":
            raise ValueError("--routed-experts works only with vLLM. Leave it out on SGLang")
        if self.admin_key and self.admin_key in (self.api_key, self.upstream_key):
            raise ValueError(
                "--admin-key equals a key that agents or upstream see, so an agent could write "
                "its own reward. Give it a key of its own"
            )
        if not (self.on_loopback or self.api_key or self.require_open or self.allow_anyone):
            raise ValueError(
                f"On {self.host or 'every address'}, any peer could call the model and fill the "
                "store. Set --api-key (ROLLFIT_API_KEY) or --require-open (ROLLFIT_REQUIRE_OPEN). "
                "If only those that you trust can reach the port, set --allow-anyone "
                "(ROLLFIT_ALLOW_ANYONE)"
            )
        if self.trainer != "auto" and (objection := PROFILES[self.trainer].objection(self.setup)):
            raise ValueError(objection)
        return self


_Level = Annotated[int, msgspec.Meta(ge=0, le=255)]


class _ImageDecoding(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Those of vLLM's settings that a trainer can repeat."""

    rgba_background_color: tuple[_Level, _Level, _Level] = WHITE
    image_mode: Literal["RGB"] = "RGB"


class _MediaDecoding(msgspec.Struct):
    image: _ImageDecoding = _ImageDecoding()


def _background(media_io_kwargs: object) -> Colour:
    return msgspec.convert(media_io_kwargs, _MediaDecoding).image.rgba_background_color


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")
