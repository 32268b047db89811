"""From a chat request to the text of its prompt, as vLLM gets there."""

from functools import partial

from rollfit.core.errors import UncountableError
from rollfit.core.messages import derived_once
from rollfit.core.request import Form
from rollfit.core.wire import Json
from rollfit.engines.repository import loading, renders_with_jinja
from rollfit.engines.vllm.content_format import takes_parts
from rollfit.engines.vllm.conversation import (
    message_for_template,
    tools_for_template,
    without_developer_role,
)
from rollfit.engines.vllm.rules import Rules, rules_for
from rollfit.engines.vllm.variables import boolean, template_variables
from rollfit.prompts.local import LocalCounter
from rollfit.prompts.options import ContentFormat
from rollfit.prompts.pretrained import load_tokenizer
from rollfit.prompts.template import ChatTemplate

# vLLM builds these models' prompts in Python, whatever template their repositories hold.
_ARCHITECTURES_WITHOUT_JINJA = (
    "GptOss",
    "DeepseekV32",
    "DeepseekV4",
    "KimiK3",
    "MoonshotKimia",
    "Inkling",
    "HYV4VL",
    "Alpamayo2Super",
)


def load_counter(
    tokenizer: str,
    *,
    chat_template: str | None = None,
    server_version: str | None = None,
    template_kwargs: Json | None = None,
    content_format: ContentFormat = "auto",
    trust_remote_code: bool = False,
) -> LocalCounter:
    """Load a hub id or a folder. This blocks for seconds. Raises UncountableError."""
    rules = rules_for(server_version)
    loaded = load_tokenizer(
        tokenizer, rebuilt=rules.rebuilds_tokenizer, trust_remote_code=trust_remote_code
    )
    with loading(tokenizer):
        sources = chat_template or loaded.chat_template
        if not sources or not renders_with_jinja(tokenizer, _ARCHITECTURES_WITHOUT_JINJA):
            sources = {}
        if not isinstance(sources, dict):
            sources = {"default": sources}
        templates = {
            name: _Template(sources[name], rules, content_format)
            for name in sources.keys() & {"default", "tool_use"}
        }
        defaults = {**loaded.special_tokens_map, **(template_kwargs or {})}
        return LocalCounter(loaded, _Renderer(templates, defaults, rules))


class _Template:
    """A chat template, and the form in which vLLM hands it the messages."""

    def __init__(self, source: str, rules: Rules, content_format: ContentFormat) -> None:
        self._template = ChatTemplate(source)
        if content_format == "auto":
            as_parts = takes_parts(self._template.tree, rules)
        else:
            as_parts = content_format == "openai"
        self._entry = derived_once(partial(message_for_template, rules=rules, as_parts=as_parts))
        knows_developer = '"developer"' in source or "'developer'" in source
        self._renames_developer = rules.developer_becomes_system and not knows_developer

    def render(self, messages: list[Json], variables: Json) -> str:
        if not isinstance(messages, list) or not messages:
            raise UncountableError("`messages` must be a list of at least one message")
        messages = list(map(self._entry, messages))
        if self._renames_developer:
            messages = without_developer_role(messages)
        return self._template.render(messages, variables)


class _Renderer:
    def __init__(self, templates: dict[str, _Template], defaults: Json, rules: Rules) -> None:
        self._templates = templates
        self._defaults = defaults
        self._rules = rules

    def render(self, body: Json) -> str:
        tools = tools_for_template(body.get("tools"), self._rules)
        variables = template_variables(body, tools, self._defaults, self._rules)
        if body.get("chat_template") or variables.get("chat_template"):
            raise UncountableError(
                "the request brings its own chat template, which is not run here"
            )
        template = self._templates.get("default")
        if variables["tools"] is not None:
            template = self._templates.get("tool_use", template)
        if template is None:
            raise UncountableError("vLLM does not render this model's chats with a Jinja template")
        return template.render(body["messages"], variables)

    def adds_special_tokens(self, body: Json, form: Form) -> bool:
        return boolean(body, "add_special_tokens", default=form == "completions")
