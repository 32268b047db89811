"""Count a request's prompt tokens in this process, before the call."""

import contextlib
from typing import Any, Self

from jinja2 import TemplateError

from rollfit.core.errors import UncountableError
from rollfit.core.wire import Json, valid_text
from rollfit.engines.vllm.conversation import tools_for_template
from rollfit.engines.vllm.rules import Rules, rules_for
from rollfit.prompts.pieces import PieceCounter, choose_boundary
from rollfit.prompts.pretrained import load_tokenizer, renders_with_jinja
from rollfit.prompts.template import ChatTemplate, ContentFormat, flag, template_variables
from rollfit.prompts.tokenizers import choose_engine

# What a chat and a tool loop repeat, to learn which added token comes once in every exchange.
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": "{}"}}
_SAMPLE_EXCHANGES: tuple[list[Json], ...] = (
    [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go on."}],
    [
        {"role": "assistant", "content": "", "tool_calls": [_CALL]},
        {"role": "tool", "content": "Done.", "tool_call_id": _CALL["id"]},
    ],
)


class LocalCounter:
    """One model's tokenizer and chat template, used as its vLLM uses them. Thread-safe."""

    def __init__(
        self, tokenizer: Any, templates: dict[str, ChatTemplate], defaults: Json, rules: Rules
    ) -> None:
        self._templates = templates
        self._defaults = {**tokenizer.special_tokens_map, **defaults}
        self._rules = rules
        self.engine, engine = choose_engine(tokenizer)
        # A base model has no template, but its prompts may still be documents that end in EOS.
        samples = self._sample_prompts() or [f"Go on.{tokenizer.eos_token}"]
        self.boundary = choose_boundary(tokenizer, engine, samples)
        self._pieces = PieceCounter(engine, self.boundary)
        ordinary = tokenizer.encode("a", add_special_tokens=False)
        self._special_tokens_added = len(tokenizer.encode("a")) - len(ordinary)
        self.filler_id: int = ordinary[-1]
        self.eos_id: int | None = tokenizer.eos_token_id

    @classmethod
    def load(
        cls,
        tokenizer: str,
        *,
        chat_template: str | None = None,
        server_version: str | None = None,
        template_kwargs: Json | None = None,
        content_format: ContentFormat = "auto",
        trust_remote_code: bool = False,
    ) -> Self:
        """Load a hub id or a folder. This blocks for seconds. Raises UncountableError."""
        rules = rules_for(server_version)
        loaded = load_tokenizer(tokenizer, rules, trust_remote_code=trust_remote_code)
        try:
            sources = chat_template or loaded.chat_template
            if not sources or not renders_with_jinja(tokenizer):
                sources = {}
            named = sources if isinstance(sources, dict) else {"default": sources}
            templates = {
                name: ChatTemplate(named[name], rules, content_format)
                for name in named.keys() & {"default", "tool_use"}
            }
            return cls(loaded, templates, template_kwargs or {}, rules)
        except UncountableError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            raise UncountableError(f"the tokenizer {tokenizer} does not work: {cause}") from error

    def count_chat(self, body: Json) -> int:
        """The prompt tokens of a chat completion. Raises only UncountableError."""
        try:
            return self._count(self.render(body), flag(body, "add_special_tokens", default=False))
        except Exception as error:
            raise _uncountable(error) from None

    def count_prompt(self, prompt: str, body: Json) -> int:
        """The tokens of one text prompt of a completion. Raises only UncountableError."""
        try:
            return self._count(prompt, flag(body, "add_special_tokens", default=True))
        except Exception as error:
            raise _uncountable(error) from None

    def count_text(self, text: str) -> int:
        """The tokens of a bare text. A lone surrogate counts as a question mark."""
        try:
            return self._pieces.count_whole(text)
        except (TypeError, ValueError):
            return self._pieces.count_whole(valid_text(text))

    def _count(self, text: str, add_special_tokens: bool) -> int:
        return self._pieces.count(text) + (self._special_tokens_added if add_special_tokens else 0)

    def render(self, body: Json) -> str:
        """The text of a chat's prompt. A malformed request may raise anything."""
        tools = tools_for_template(body.get("tools"), self._rules)
        variables = template_variables(body, tools, self._defaults, self._rules)
        if body.get("chat_template") or variables.get("chat_template"):
            raise UncountableError(
                "the request brings its own chat template, which is not run here"
            )
        with_tools = variables["tools"] is not None and "tool_use" in self._templates
        template = self._templates.get("tool_use" if with_tools else "default")
        if template is None:
            raise UncountableError("vLLM does not render this model's chats with a Jinja template")
        return template.render(body["messages"], variables)

    def _sample_prompts(self) -> list[str]:
        prompts = []
        for exchange in _SAMPLE_EXCHANGES:
            with contextlib.suppress(Exception):  # not every template takes tool calls
                messages = [{"role": "user", "content": "Start."}, *exchange * 4]
                prompts.append(self.render({"messages": messages}))
        return prompts


def _uncountable(error: Exception) -> UncountableError:
    """Other errors' own words may quote the request, so only their kind is passed on."""
    if isinstance(error, UncountableError):
        return error
    if isinstance(error, TemplateError):
        return UncountableError("the chat template refuses this conversation")
    return UncountableError(f"the request is malformed ({type(error).__name__})")
