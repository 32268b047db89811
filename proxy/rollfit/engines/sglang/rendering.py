"""From a chat request to the text of its prompt, as SGLang gets there."""

from pathlib import Path
from typing import Any

from jinja2 import nodes

from rollfit.core.errors import UncountableError
from rollfit.core.request import Form
from rollfit.core.wire import Json, loads
from rollfit.engines.sglang.conversation import messages_for_template, tools_for_template
from rollfit.engines.sglang.discovery import ServerInfo
from rollfit.engines.sglang.rules import Rules, rules_for
from rollfit.engines.templates import is_content, loading, renders_with_jinja
from rollfit.prompts.local import LocalCounter, PromptOptions
from rollfit.prompts.pretrained import load_tokenizer, model_file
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
    loaded = load_as_served(tokenizer, trust_remote_code=options.trust_remote_code)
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
        # Nemotron 3 Super's template has a switch of its own for the effort `low`.
        is_nemotron = "low_effort" in source and "truncate_history_thinking" in source
        self._has_low_effort = is_nemotron and rules.effort_enables_thinking

    def render(self, body: Json) -> str:
        if self._template is None:
            raise UncountableError("SGLang renders this model's chats with no template known here")
        messages = messages_for_template(body, self._rules, keeps_parts=self._keeps_parts)
        variables = self._fixed | _template_variables(body, self._defaults, self._rules) | _ALWAYS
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
    """Whether SGLang gives this template content as a list of parts. This copies its guess."""
    if any(word in source for word in _MEDIA_WORDS):
        return True
    return any(is_content(loop.iter, _MESSAGE_NAMES) for loop in template.tree.find_all(nodes.For))


# The tokenizer. SGLang loads it with transformers 5, and undoes two of that release's changes.

# In transformers 4, these put BOS in front of a text unless their settings said otherwise.
_ADD_BOS = (
    "CodeLlamaTokenizer",
    "GemmaTokenizer",
    "LlamaTokenizer",
    "CohereTokenizerFast",
)


def load_as_served(name: str, *, trust_remote_code: bool) -> Any:
    """Raises UncountableError."""
    tokenizer = load_tokenizer(name, rebuilt=True, trust_remote_code=trust_remote_code)
    if tokenizer.is_fast:
        with loading(name):
            _split_as_its_file_says(tokenizer.backend_tokenizer, name)
            _add_bos_as_its_settings_say(tokenizer, name)
    return tokenizer


def _split_as_its_file_says(backend: Any, name: str) -> None:
    """Only where the tokenizer's class has put in a pre-tokenizer of another kind."""
    file = model_file(name, "tokenizer.json")
    if file is None:
        return
    saved = type(backend).from_file(str(file))
    kinds = {type(each.pre_tokenizer) for each in (saved, backend)}
    if len(kinds) == 2 and type(None) not in kinds:
        for part in ("normalizer", "pre_tokenizer", "decoder"):
            setattr(backend, part, getattr(saved, part))


def _add_bos_as_its_settings_say(tokenizer: Any, name: str) -> None:
    file = model_file(name, "tokenizer_config.json")
    settings = loads(file.read_bytes()) if file else {}
    if not str(settings.get("tokenizer_class")).startswith(_ADD_BOS):
        return
    adds_bos = settings.get("add_bos_token") is not False
    if (tokenizer.add_bos_token, tokenizer.add_eos_token) != (adds_bos, False):
        tokenizer.add_eos_token = False
        tokenizer.add_bos_token = adds_bos


# The variables that a template gets beside the messages and the tools

# SGLang passes these to transformers itself, so a request that names one fails or is rendered anew.
_RESERVED = frozenset({"chat_template", "tools", "add_generation_prompt", "continue_final_message"})


def _template_variables(body: Json, defaults: Json, rules: Rules) -> Json:
    """The request's kwargs win over what its effort implies, and both over the server's."""
    if body.get("thinking") is not None or body.get("reasoning") is not None:
        raise UncountableError("SGLang reads `thinking` and `reasoning` by the model's family")
    kwargs = dict(body.get("chat_template_kwargs") or {})
    effort = body.get("reasoning_effort")
    if effort == "off":
        effort = "none"
    if effort == "none" or (effort is not None and rules.effort_enables_thinking):
        kwargs = dict.fromkeys(("thinking", "enable_thinking"), effort != "none") | kwargs
    if kwargs.get("reasoning_effort") is None:
        kwargs.pop("reasoning_effort", None)
    variables = defaults | kwargs
    if effort is not None:
        variables.setdefault("reasoning_effort", effort)
    if not _RESERVED.isdisjoint(variables):
        raise UncountableError("`chat_template_kwargs` names a variable that SGLang sets itself")
    return variables
