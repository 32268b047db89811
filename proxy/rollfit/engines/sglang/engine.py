"""SGLang as an Engine. The modules beside this one do the work."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Self

from msgspec import Raw

from rollfit.core.drop import Drop
from rollfit.core.images import ImagePart, images_in
from rollfit.core.reply import Chunk, Reply
from rollfit.core.request import Form, ModelRequest
from rollfit.core.wire import Json, dumps
from rollfit.engines import routes
from rollfit.engines.base import Card, Engine, Get, Post, Reshape, Shortcoming, Wording
from rollfit.engines.requests import salted, without_limit
from rollfit.engines.sglang import discovery, rendering, replies, requests, shapes, vision
from rollfit.engines.sglang.discovery import ServerInfo
from rollfit.engines.sglang.rules import Rules, rules_for
from rollfit.fitting.counts import Count
from rollfit.prompts.local import LocalCounter, PromptOptions

# With no `add_generation_prompt`, /tokenize renders these as a chat does.
_COUNTED_FIELDS = {
    "chat": ("model", "messages", "continue_final_message", *requests.PROMPT_FIELDS),
    "completions": ("model", "prompt"),
}


@dataclass(frozen=True)
class Sglang(Engine):
    version: str | None = None
    info: ServerInfo = field(default_factory=ServerInfo)

    name = "sglang"
    wording = Wording(
        title="SGLang",
        window_flag="--context-length",
        whole_ids_since="0.5.20",
        no_defaults_flag="--sampling-defaults openai",
        for_processed_logprobs="Start SGLang with SGLANG_RETURN_ORIGINAL_LOGPROB=0",
        processed_logprobs_follow="a call's temperature",
    )
    own_fields = requests.OWN_FIELDS
    sampling_fields = requests.SAMPLING_FIELDS
    keep_stop_field = "no_stop_trim"
    prompt_fields = requests.PROMPT_FIELDS
    image_fields = vision.IMAGE_FIELDS
    drops_alpha = True

    @property
    def _rules(self) -> Rules:
        return rules_for(self.version)

    @staticmethod
    def recognises(listing: bytes) -> bool:
        return discovery.recognises(listing)

    @staticmethod
    def cards(listing: bytes) -> dict[str, Card] | None:
        return discovery.cards(listing)

    @classmethod
    async def discover(cls, cards: Mapping[str, Card], get: Get) -> Self:
        info = await discovery.server_info(get)
        return cls(info.version, info)

    def improves_on(self, known: Self) -> bool:
        # Its model path follows each weight update from the disk, and that is no other model.
        return self.version != known.version

    def completed(self, card: Card) -> Card:
        return discovery.completed(card, self.info)

    def answers_as(self, name: str, listed: Collection[str]) -> str:
        return discovery.answers_as(name, listed)

    def shortcomings(self) -> list[Shortcoming]:
        return discovery.shortcomings(self.info)

    def load_counter(self, tokenizer: str, options: PromptOptions) -> LocalCounter:
        return rendering.load_counter(tokenizer, options, self.info)

    def encode_count(self, request: ModelRequest, headers: Mapping[str, str]) -> Post:
        body = routes.given(request.body, _COUNTED_FIELDS[request.form])
        if images_in(body.get("messages")):
            body |= routes.given(request.body, self.image_fields)
            return vision.encode_count(body, headers)
        return Post("/tokenize", dumps(body), headers)

    def decode_count(self, status: int, data: bytes) -> Count | None:
        return vision.decode_count(status, data) or routes.decode_count(status, data)

    def makes_own_prompt(self, body: Json) -> bool:
        return requests.makes_own_prompt(body)

    def prompt_tokens_kept(self, body: Json) -> int | None:
        return None

    def stated_prompt_tokens(self, request: ModelRequest, reply: Reply) -> int | None:
        return reply.usage.prompt_tokens

    def explain_mismatch(self, body: Json, ours: int, theirs: int) -> str:
        if "messages" not in body:
            return "The tokenizers probably differ: give --tokenizer the server's --tokenizer-path."
        return (
            "SGLang probably has another template or tokenizer for this model: give "
            "--chat-template the file that it uses, or --tokenizer its --tokenizer-path."
        )

    def in_own_words(self, body: Json) -> Json:
        if self._rules.reads_reasoning:
            return body
        return requests.with_reasoning_content(body)

    def salted(self, body: Json, salt: str) -> Json:
        return salted(body, salt)

    def encode(
        self, request: ModelRequest, base_path: str, headers: Mapping[str, str], call_id: str
    ) -> Post:
        stream = request.stream and self.can_stream(request)
        return requests.encode(request, base_path, headers, self._rules, stream=stream)

    def can_stream(self, request: ModelRequest) -> bool:
        if request.form == "completions" or not self._rules.has_chat_ids:
            return True  # a plain reply would have nothing more
        return discovery.streams_chats(self.info)

    def reshaper(self, request: ModelRequest) -> Reshape:
        if request.form == "completions":
            return list
        if request.stream and self.can_stream(request):
            return shapes.ChatStream(request)
        return partial(shapes.plain_chat, request)

    def with_own_fields(self, request: ModelRequest, placeholder: list[Chunk]) -> list[Chunk]:
        if request.form == "completions":
            return placeholder
        return shapes.placeholder(request, placeholder)

    def decode(self, data: bytes) -> Chunk | None:
        return replies.decode(data)

    def settle(self, request: ModelRequest, reply: Reply) -> Reply:
        return replies.settle(request, reply)

    def flaw(self, reply: Reply) -> Drop | None:
        return replies.flaw(reply)

    def may_hide_abort(self, request: ModelRequest) -> bool:
        return False  # only a reply that stopped is said to end in tool calls

    def forces_tokens(self, body: Json, reply: Reply) -> bool:
        return requests.forces_tokens(body, reply, self.info.tool_call_parser)

    def applies_model_defaults(self, form: Form) -> bool:
        return form == "chat" and self.info.sampling_defaults != "openai"

    def classify(
        self, request: ModelRequest, status: int, data: bytes, retry_after: str | None
    ) -> Drop:
        return replies.classify(status, data, retry_after)

    def may_lack_model(self, drop: Drop) -> bool:
        return drop.error.status in (400, 404) and "lora" in drop.cause.lower()

    def without_limit(self, request: ModelRequest) -> Json | None:
        return without_limit(request)

    def alters_images(self, body: Json, images: Sequence[ImagePart]) -> bool:
        return vision.alters_images(body, images)

    def image_limit(self, drop: Drop) -> int | None:
        return vision.image_limit(drop)

    def lacks_token_in(self) -> str | None:
        if self._rules.has_chat_ids:
            return None
        return f"SGLang takes a chat's prompt as ids from 0.5.13, and this is {self.version}"

    def takes_prompt_ids(self, body: Json) -> bool:
        # Given ids, SGLang would silently leave the images out.
        return not requests.makes_own_prompt(body) and not images_in(body.get("messages"))

    def with_prompt_ids(self, body: Json, ids: Raw) -> Json:
        return body | {"input_ids": ids}
