"""From a chat request to the text of its prompt."""

from typing import Literal

from jinja2 import TemplateSyntaxError

from rollfit.core.errors import UncountableError
from rollfit.core.wire import Json
from rollfit.engines.vllm.content_format import takes_parts
from rollfit.engines.vllm.conversation import messages_for_template, without_developer_role
from rollfit.engines.vllm.rules import Rules
from rollfit.prompts.sandbox import Sandbox

ContentFormat = Literal["auto", "string", "openai"]

# The mark that transformers puts where an open message ends. Its wording and its trailing space
# matter, since a template may trim it or print it twice.
_OPEN_END = "CONTINUE_FINAL_MESSAGE_TAG "


class ChatTemplate:
    def __init__(self, source: str, rules: Rules, content_format: ContentFormat) -> None:
        sandbox = Sandbox()
        try:
            tree = sandbox.parse(source)
            self._compiled = sandbox.from_string(source)
        except TemplateSyntaxError as error:
            raise UncountableError(
                f"the chat template is not valid Jinja (line {error.lineno}: {error.message})"
            ) from None
        self._rules = rules
        self._as_parts = (
            takes_parts(tree, rules) if content_format == "auto" else content_format == "openai"
        )
        knows_developer = '"developer"' in source or "'developer'" in source
        self._renames_developer = rules.developer_becomes_system and not knows_developer

    def render(self, messages: list[Json], variables: Json) -> str:
        """`variables` are those of `template_variables`, with the tokenizer's special tokens."""
        conversation = messages_for_template(messages, self._rules, as_parts=self._as_parts)
        if self._renames_developer:
            conversation = without_developer_role(conversation)
        variables = {**variables, "messages": conversation}
        if not variables.pop("continue_final_message"):
            return self._compiled.render(variables)
        if variables["add_generation_prompt"]:
            raise UncountableError("continue_final_message needs add_generation_prompt: false")
        final = conversation[-1]
        if isinstance(final["content"], str):
            final["content"] += _OPEN_END
        else:
            final["content"][-1]["text"] += _OPEN_END
        text = self._compiled.render(variables)
        end = text.rindex(_OPEN_END.strip())
        return text[:end] if text.startswith(_OPEN_END, end) else text[:end].rstrip()


def template_variables(body: Json, tools: list[Json] | None, defaults: Json, rules: Rules) -> Json:
    """The server's default kwargs, the request's kwargs and its own fields, in vLLM's order."""
    kwargs = body.get("chat_template_kwargs") or {}
    fields = {
        "add_generation_prompt": flag(body, "add_generation_prompt", default=True),
        "continue_final_message": flag(body, "continue_final_message", default=False),
        **optional_variables(body, rules),
    }
    if rules.fields_beat_kwargs:
        given = {k: v for k, v in (kwargs | fields).items() if v is not None and v != "auto"}
    else:
        given = fields | kwargs
    with_tools = {} if tools is None else {"tools": tools}
    return {"tools": None, "documents": None, **defaults, **with_tools, **given}


def optional_variables(body: Json, rules: Rules) -> Json:
    """What the fields `documents` and `reasoning_effort` give the template."""
    variables = {}
    if body.get("documents") is not None:
        variables["documents"] = body["documents"]
    if (effort := body.get("reasoning_effort")) is not None and rules.passes_reasoning_effort:
        variables["reasoning_effort"] = effort
        decided = "enable_thinking" in (body.get("chat_template_kwargs") or {})
        if rules.effort_enables_thinking and not decided:
            variables["enable_thinking"] = effort != "none"
    return variables


def flag(body: Json, name: str, *, default: bool) -> bool:
    value = body.get(name, default)
    if value not in (True, False):  # vLLM reads "no" as false, and Python does not
        raise UncountableError(f"`{name}` must be true or false")
    return bool(value)
