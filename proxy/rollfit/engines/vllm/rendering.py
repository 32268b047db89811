"""From a chat request to the text of its prompt, as vLLM gets there."""

from collections.abc import Iterator
from functools import partial

from jinja2 import nodes

from rollfit.core.errors import UncountableError
from rollfit.core.messages import derived_once
from rollfit.core.request import Form
from rollfit.core.wire import Json
from rollfit.engines.templates import is_content, loading, name_of, renders_with_jinja, source_of
from rollfit.engines.vllm.conversation import (
    message_for_template,
    tools_for_template,
    without_developer_role,
)
from rollfit.engines.vllm.rules import Rules, rules_for
from rollfit.prompts.local import ContentFormat, LocalCounter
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
        return _boolean(body, "add_special_tokens", default=form == "completions")


# The form of a message's content


def takes_parts(tree: nodes.Template, rules: Rules) -> bool:
    """Whether vLLM gives this template each content as a list of parts, and not as a string.

    vLLM guesses from the syntax tree: parts, if some loop runs over a message's content. The aim
    is to make the same guess, even where the guess is wrong.
    """
    histories = _names_of_history(tree, rules)
    loops = list(tree.find_all(nodes.For))
    targets = [loop.target for loop in loops if name_of(source_of(loop.iter)) in histories]
    messages = {target.name for target in targets if isinstance(target, nodes.Name)}
    if not rules.sees_namespaces:
        assignments = tree.find_all(nodes.Assign)
        targets += [a.target for a in assignments if name_of(source_of(a.node)) in histories]
    # vLLM's search fails, and settles for strings, if messages go to anything but a plain name.
    if not all(isinstance(target, nodes.Name) for target in targets):
        return False
    content_names = _names_of_content(tree, messages, rules)
    for loop in loops:
        by_name = isinstance(loop.iter, nodes.Name) and loop.iter.name in content_names[id(loop)]
        if by_name or is_content(loop.iter, messages):
            return isinstance(loop.target, nodes.Name)
    return False


def _names_of_history(tree: nodes.Template, rules: Rules) -> set[str]:
    """`messages`, and every name that is assigned from it."""
    assignments = list(_assignments(tree, rules))
    names = {"messages"}
    while True:
        assigned = {name for name, value in assignments if name_of(source_of(value)) in names}
        if assigned <= names:
            return names
        names |= assigned


def _assignments(tree: nodes.Template, rules: Rules) -> Iterator[tuple[str, nodes.Node]]:
    for assignment in tree.find_all(nodes.Assign):
        name, value = name_of(assignment.target), assignment.node
        if name and ("." not in name or rules.sees_namespaces):
            yield name, value
        creates_namespace = isinstance(value, nodes.Call) and name_of(value.node) == "namespace"
        if isinstance(value, nodes.Call) and creates_namespace and rules.sees_namespaces:
            yield from ((f"{name}.{keyword.key}", keyword.value) for keyword in value.kwargs)


def _names_of_content(
    tree: nodes.Template, messages: set[str], rules: Rules
) -> dict[int, set[str]]:
    """For each loop, the plain variables that are taken to hold a message's content."""
    everywhere = {"content"} if rules.sees_content_variable else set()
    names = {id(loop): everywhere for loop in tree.find_all(nodes.For)}
    if not rules.sees_macro_parameters:
        return names
    calls = list(tree.find_all(nodes.Call))
    for macro in tree.find_all(nodes.Macro):
        parameters = [parameter.name for parameter in macro.args]
        bound: list[tuple[str, nodes.Node]] = []
        for call in calls:
            if name_of(call.node) == macro.name:
                bound += zip(parameters, call.args, strict=False)
                bound += [(keyword.key, keyword.value) for keyword in call.kwargs]
        given = {name for name, value in bound if is_content(value, messages)}
        names |= {id(loop): given for loop in macro.find_all(nodes.For)}
    return names


# The variables that a template gets beside the messages


def template_variables(body: Json, tools: list[Json] | None, defaults: Json, rules: Rules) -> Json:
    """The server's default kwargs, the request's kwargs and its own fields, in vLLM's order."""
    kwargs = body.get("chat_template_kwargs") or {}
    fields = {
        "add_generation_prompt": _boolean(body, "add_generation_prompt", default=True),
        "continue_final_message": _boolean(body, "continue_final_message", default=False),
        **optional_variables(body, rules),
    }
    if rules.fields_beat_kwargs:
        given = {
            name: value
            for name, value in (kwargs | fields).items()
            if value is not None and value != "auto"
        }
    else:
        given = fields | kwargs
    variables = {"tools": None, "documents": None, **defaults}
    if tools is not None:
        variables["tools"] = tools
    return variables | given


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


def _boolean(body: Json, name: str, *, default: bool) -> bool:
    value = body.get(name, default)
    if value not in (True, False):  # vLLM reads "no" as false, and Python does not
        raise UncountableError(f"`{name}` must be true or false")
    return bool(value)
