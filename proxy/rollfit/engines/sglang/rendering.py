"""From a chat request to the text of its prompt, as SGLang gets there."""

from pathlib import Path
from typing import Any

from jinja2 import nodes

from rollfit.core.errors import UncountableError
from rollfit.core.request import Form
from rollfit.core.wire import Json, loads
from rollfit.engines.repository import loading, renders_with_jinja
from rollfit.engines.sglang.conversation import messages_for_template
from rollfit.engines.sglang.discovery import ServerInfo
from rollfit.engines.sglang.rules import Rules, rules_for
from rollfit.engines.sglang.tokenizer import load
from rollfit.engines.sglang.tools import tools_for_template
from rollfit.engines.sglang.variables import template_variables
from rollfit.engines.syntax import is_content
from rollfit.prompts.local import LocalCounter
from rollfit.prompts.options import PromptOptions
from rollfit.prompts.template import ChatTemplate

# With these, SGLang builds prompts in Python or by rules of the model's own, whatever its template.
_ARCHITECTURES_WITHOUT_JINJA = (
    "DeepseekV4",
    "Ergo",
    "Ernie5_5",
    "GigaChat4",
    "Inkling",
    "KimiK3",
    "MiniMaxM3",
    "Qwen4",
)
_PARSERS_WITHOUT_JINJA = ("deepseekv32", "deepseekv4", "deepseekv41", "kimi_k3")
# A template that has one of these anywhere, even in a comment, is taken for a multimodal one.
_MEDIA_WORDS = ("image", "audio", "video", "vision")
_MESSAGE_NAMES = ("message", "msg", "m")
_ALWAYS = {"add_generation_prompt": True, "continue_final_message": False}


def load_counter(tokenizer: str, options: PromptOptions, info: ServerInfo) -> LocalCounter:
    """Load a hub id or a folder. This blocks for seconds. Raises UncountableError."""
    loaded = load(tokenizer, trust_remote_code=options.trust_remote_code)
    with loading(tokenizer):
        source = None
        has_jinja = renders_with_jinja(tokenizer, _ARCHITECTURES_WITHOUT_JINJA)
        if has_jinja and info.tool_call_parser not in _PARSERS_WITHOUT_JINJA:
            source = _source(loaded, options, info)
        defaults = options.template_kwargs or loads(info.template_kwargs) or {}
        renderer = _Renderer(source, loaded.special_tokens_map, defaults, rules_for(info.version))
        return LocalCounter(loaded, renderer)


def _source(tokenizer: Any, options: PromptOptions, info: ServerInfo) -> str | None:
    """None if the server's template is not Jinja, or is a file that this machine lacks."""
    file = options.chat_template
    if file is None and info.chat_template:
        path = Path(info.chat_template)
        if path.suffix != ".jinja" or not path.is_file():
            return None
        file = path.read_text("utf-8")
    if file is not None:
        return file.strip("\n").replace("\\n", "\n")
    own: str | dict[str, str] | None = tokenizer.chat_template
    if isinstance(own, dict):
        return own[info.hf_chat_template_name or next(iter(own))]
    return own


class _Renderer:
    def __init__(self, source: str | None, tokens: Json, defaults: Json, rules: Rules) -> None:
        self._template = ChatTemplate(source) if source else None
        self._fixed = {"documents": None, **tokens}
        self._defaults = defaults
        self._rules = rules
        source = source or ""
        self._keeps_parts = self._template is not None and _takes_parts(source, self._template)
        # Nemotron 3 Super's, which has a switch of its own for this effort.
        is_nemotron = "low_effort" in source and "truncate_history_thinking" in source
        self._has_low_effort = is_nemotron and rules.effort_enables_thinking

    def render(self, body: Json) -> str:
        if self._template is None:
            raise UncountableError("SGLang renders this model's chats with no template known here")
        messages = messages_for_template(body, self._rules, keeps_parts=self._keeps_parts)
        variables = self._fixed | template_variables(body, self._defaults, self._rules) | _ALWAYS
        if self._has_low_effort and variables.get("reasoning_effort") == "low":
            variables.setdefault("low_effort", True)
        tools = tools_for_template(body, self._rules)
        try:
            return self._template.render(messages, variables | {"tools": tools})
        except Exception:
            if tools is None:
                raise
        bare_tools = [tool["function"] for tool in tools]
        return self._template.render(messages, variables | {"tools": bare_tools})

    def adds_special_tokens(self, body: Json, form: Form) -> bool:
        return form == "completions"


def _takes_parts(source: str, template: ChatTemplate) -> bool:
    """SGLang's guess, including where it is wrong."""
    if any(word in source for word in _MEDIA_WORDS):
        return True
    return any(is_content(loop.iter, _MESSAGE_NAMES) for loop in template.tree.find_all(nodes.For))
