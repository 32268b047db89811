"""vLLM as an Engine. The modules beside this one do the work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import msgspec
from msgspec import Raw

from rollfit.core.drop import Drop
from rollfit.core.images import ImagePart
from rollfit.core.reply import Chunk, Reply
from rollfit.core.request import ModelRequest
from rollfit.core.sampling import NEUTRAL
from rollfit.core.wire import Json, dumps
from rollfit.engines.base import Card, Engine, Get, Post, Wording
from rollfit.engines.requests import salted, without_limit
from rollfit.engines.routes import cards, read
from rollfit.engines.vllm import counting, rendering, replies, requests, vision
from rollfit.fitting.counts import Count
from rollfit.prompts.local import LocalCounter, PromptOptions


@dataclass(frozen=True)
class Vllm(Engine):
    version: str | None = None
    chat_template: str | None = None  # known with --enable-tokenizer-info-endpoint only

    name = "vllm"
    wording = Wording(
        title="vLLM",
        window_flag="--max-model-len",
        whole_ids_since="0.13",
        no_defaults_flag="--generation-config vllm",
        for_processed_logprobs="Start vLLM with --logprobs-mode processed_logprobs",
        processed_logprobs_follow="a call's sampling",
    )
    own_fields = requests.OWN_FIELDS
    sampling_fields = requests.SAMPLING_FIELDS
    keep_stop_field = "include_stop_str_in_output"
    prompt_fields = requests.PROMPT_FIELDS
    image_fields = vision.IMAGE_FIELDS

    @staticmethod
    def recognises(listing: bytes) -> bool:
        return True

    @staticmethod
    def cards(listing: bytes) -> dict[str, Card] | None:
        return cards(listing)

    @classmethod
    async def discover(cls, cards: Mapping[str, Card], get: Get) -> Self:
        if not any(card.tokenizer or card.window for card in cards.values()):
            return cls()  # a gateway lists the models, and its /version would be its own
        return cls(await _version(get), await _chat_template(get))

    @property
    def may_have_middleware(self) -> bool:
        return self.version is not None  # else a gateway stands before it

    def load_counter(self, tokenizer: str, options: PromptOptions) -> LocalCounter:
        return rendering.load_counter(
            tokenizer,
            chat_template=options.chat_template or self.chat_template,
            server_version=self.version,
            template_kwargs=options.template_kwargs,
            content_format=options.content_format,
            trust_remote_code=options.trust_remote_code,
        )

    def encode_count(self, request: ModelRequest, headers: Mapping[str, str]) -> Post:
        body = counting.tokenize_body(request.body, request.form, self.version)
        return Post("/tokenize", dumps(body), headers)

    def decode_count(self, status: int, data: bytes) -> Count | None:
        return counting.decode_count(status, data)

    def makes_own_prompt(self, body: Json) -> bool:
        return requests.makes_own_prompt(body)

    def prompt_tokens_kept(self, body: Json) -> int | None:
        return requests.prompt_tokens_kept(body)

    def stated_prompt_tokens(self, request: ModelRequest, reply: Reply) -> int | None:
        if request.prompts > 1 and request.choices_per_prompt > 1:
            return None  # some versions count a listed prompt once per choice, or not at all
        return reply.usage.prompt_tokens

    def explain_mismatch(self, body: Json, ours: int, theirs: int) -> str:
        return counting.probable_cause(body, ours, theirs)

    def salted(self, body: Json, salt: str) -> Json:
        return salted(body, salt)

    def encode(
        self, request: ModelRequest, base_path: str, headers: Mapping[str, str], call_id: str
    ) -> Post:
        return requests.encode(request, base_path, headers, call_id, self.version)

    def decode(self, data: bytes) -> Chunk | None:
        return replies.decode(data)

    def decode_numbers(self, data: bytes) -> Chunk | None:
        return replies.decode_numbers(data)

    def settle(self, request: ModelRequest, reply: Reply) -> Reply:
        return replies.settle(request, reply)

    def flaw(self, reply: Reply) -> Drop | None:
        return replies.flaw(reply)

    def may_hide_abort(self, request: ModelRequest) -> bool:
        return replies.may_hide_abort(request, self.version)

    def forces_tokens(self, body: Json, reply: Reply) -> bool:
        return requests.forces_tokens(body, reply, self.version)

    def classify(
        self, request: ModelRequest, status: int, data: bytes, retry_after: str | None
    ) -> Drop:
        return replies.classify(request, status, data, retry_after)

    def without_limit(self, request: ModelRequest) -> Json | None:
        return without_limit(request)

    def alters_images(self, body: Json, images: Sequence[ImagePart]) -> bool:
        return vision.alters_images(body, images, self.version)

    def image_limit(self, drop: Drop) -> int | None:
        return vision.image_limit(drop)

    @property
    def hides_its_flags(self) -> bool:
        return True

    @property
    def may_hide_tool_grammar(self) -> bool:
        return requests.has_tool_strict_levels(self.version)

    def encode_defaults_query(self, headers: Mapping[str, str]) -> Post | None:
        return Post("/v1/completions/render", dumps({"prompt": "Hi.", "max_tokens": 1}), headers)

    def decode_defaults(self, status: int, data: bytes) -> Json | None:
        return _sampling_defaults(data) if status == 200 else None

    def lacks_routes(self) -> str | None:
        return None

    def with_routes_from(self, body: Json, start: int) -> Json:
        return body | {"routed_experts_prompt_start": start}

    def lacks_token_in(self) -> str | None:
        return requests.lacks_token_in(self.version)

    @property
    def flags_for_prompt_ids(self) -> str | None:
        return requests.flags_for_prompt_ids(self.version)

    def takes_prompt_ids(self, body: Json) -> bool:
        return requests.takes_prompt_ids(body)

    def with_prompt_ids(self, body: Json, ids: Raw) -> Json:
        return requests.with_prompt_ids(body, ids)


# What vLLM says about itself


class _Version(msgspec.Struct):
    version: str


class _TokenizerInfo(msgspec.Struct):
    chat_template: str


class _Rendered(msgspec.Struct):
    sampling_params: Json


async def _version(get: Get) -> str | None:
    answer = read(await get("/version"), _Version)
    return answer.version if answer else None


async def _chat_template(get: Get) -> str | None:
    answer = read(await get("/tokenizer_info"), _TokenizerInfo)
    return answer.chat_template if answer else None


def _sampling_defaults(rendered: bytes) -> Json | None:
    """The sampling of a call that named none. From 0.30, this route needs --enable-scale-out."""
    prompts = read(rendered, list[_Rendered])
    if not prompts:
        return None
    filled = prompts[0].sampling_params
    return {name: filled[name] for name in NEUTRAL if isinstance(filled.get(name), int | float)}
