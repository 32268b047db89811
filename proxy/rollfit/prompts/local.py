"""Count a request's prompt tokens in this process, before the call."""

import contextlib
from typing import Any, Literal, NamedTuple, Protocol

from jinja2 import TemplateError

from rollfit.core.errors import UncountableError
from rollfit.core.images import images_in
from rollfit.core.request import Form
from rollfit.core.wire import Json, valid_text
from rollfit.fitting.counts import Count, plus
from rollfit.fitting.images import MeasureImage, unmeasured
from rollfit.prompts.pieces import ANY_WINDOW, PieceCounter, choose_boundary
from rollfit.prompts.pretrained import (
    GENERATION_CONFIG,
    model_file,
    pads_of,
    stated_defaults,
    stated_end_ids,
)
from rollfit.prompts.suffix import Suffixes
from rollfit.prompts.tokenizers import Vocabulary, choose_library

# An exchange of a chat, and one of a tool loop. They show which added token is in every exchange.
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": "{}"}}
_SAMPLE_EXCHANGES: tuple[list[Json], ...] = (
    [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go on."}],
    [
        {"role": "assistant", "content": "", "tool_calls": [_CALL]},
        {"role": "tool", "content": "Done.", "tool_call_id": _CALL["id"]},
    ],
)


ContentFormat = Literal["auto", "string", "openai"]


class PromptOptions(NamedTuple):
    """What the user has said about how the server makes its prompts."""

    chat_template: str | None = None
    template_kwargs: Json | None = None
    content_format: ContentFormat = "auto"
    trust_remote_code: bool = False


class Renderer(Protocol):
    """How one engine turns a request into text. A malformed request may raise anything."""

    def render(self, body: Json) -> str:
        """The text of a chat's prompt."""

    def adds_special_tokens(self, body: Json, form: Form) -> bool: ...


class LocalCounter:
    """One model's tokenizer and chat template, used as its engine uses them. Thread-safe.

    Counts are exact, except of a text that alone is far too long for the `window`.
    """

    def __init__(self, tokenizer: Any, renderer: Renderer) -> None:
        self._renderer = renderer
        self.render = renderer.render
        self.library, count_each, encode = choose_library(tokenizer)
        self.vocabulary = Vocabulary(tokenizer, encode)
        self.suffixes = Suffixes(self.render, self.vocabulary)
        samples = self._sample_prompts()
        self.has_template = bool(samples)
        # A base model has no template, but its prompts may still be documents that end in EOS.
        prompts = samples or [f"Go on.{tokenizer.eos_token}"]
        self.boundary = choose_boundary(tokenizer, count_each, prompts)
        self._pieces = PieceCounter(count_each, self.boundary)
        ordinary = tokenizer.encode("a", add_special_tokens=False)
        self._special_tokens_added = len(tokenizer.encode("a")) - len(ordinary)
        self.filler_id: int = ordinary[-1]
        self.eos_id: int | None = tokenizer.eos_token_id
        source = tokenizer.name_or_path
        model_file(source, GENERATION_CONFIG)  # which downloads it
        self.stated_defaults = stated_defaults(source)
        # The tokens that are sure to end a reply, and all that may.
        self.stated_end_ids = frozenset([self.eos_id, *stated_end_ids(source)])
        self.end_ids = _end_ids(tokenizer)
        self.pads = pads_of(tokenizer)
        self.vocabulary_size = max(
            len(tokenizer), max(tokenizer.added_tokens_decoder, default=0) + 1
        )

    def render_chat(self, body: Json) -> str:
        """The text of a chat completion's prompt. Raises only UncountableError."""
        try:
            return self.render(body)
        except Exception as error:
            raise _uncountable(error) from None

    def count_chat(
        self, body: Json, window: int = ANY_WINDOW, measure_image: MeasureImage = unmeasured
    ) -> Count:
        """The prompt tokens of a chat completion. Raises only UncountableError."""
        text = self.render_chat(body)
        added = [measure_image(image) for image in images_in(body["messages"])]
        if None in added:
            raise UncountableError("an image is not text, and the server has not said its size")
        return plus(self.count_rendered(text, body, window), sum(filter(None, added)))

    def count_rendered(self, text: str, body: Json, window: int) -> Count:
        """The same, of a chat with no images that has been rendered."""
        try:
            return self._count(text, body, "chat", window)
        except Exception as error:
            raise _uncountable(error) from None

    def count_prompt(self, prompt: str, body: Json, window: int = ANY_WINDOW) -> Count:
        """The tokens of one text prompt of a completion. Raises only UncountableError."""
        try:
            return self._count(prompt, body, "completions", window)
        except Exception as error:
            raise _uncountable(error) from None

    def count_text(self, text: str, window: int = ANY_WINDOW) -> int:
        """The tokens of a bare text. A lone surrogate counts as a question mark."""
        try:
            return self._pieces.measure(text, window)
        except (TypeError, ValueError):
            return self._pieces.measure(valid_text(text), window)

    def _count(self, text: str, body: Json, form: Form, window: int) -> Count:
        count = self._pieces.count(text, window)
        if self._renderer.adds_special_tokens(body, form):
            return plus(count, self._special_tokens_added)
        return count

    def _sample_prompts(self) -> list[str]:
        prompts = []
        for exchange in _SAMPLE_EXCHANGES:
            with contextlib.suppress(Exception):  # not every template takes tool calls
                messages = [{"role": "user", "content": "Start."}, *exchange * 4]
                prompts.append(self.render({"messages": messages}))
        return prompts


def _end_ids(tokenizer: Any) -> frozenset[int]:
    """A model's files may name more end tokens than its tokenizer does, but all are special."""
    if tokenizer.eos_token_id is None:
        return frozenset()
    special = [number for number, token in tokenizer.added_tokens_decoder.items() if token.special]
    return frozenset([tokenizer.eos_token_id, *special])


def _uncountable(error: Exception) -> UncountableError:
    """Other errors' own words may quote the request, so only their kind is passed on."""
    if isinstance(error, UncountableError):
        return error
    if isinstance(error, TemplateError):
        return UncountableError("the chat template refuses this conversation")
    return UncountableError(f"the request is malformed ({type(error).__name__})")
