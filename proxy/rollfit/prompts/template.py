"""A Jinja chat template, run as transformers runs it.

rollfit renders without transformers, whose handling of messages changes between releases: the
server's release decides the count, not the one installed here. Its deep copies of every
conversation also cost more than the rendering.
"""

import functools
import json
from copy import deepcopy
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from rollfit.core import abandoning
from rollfit.core.errors import UncountableError
from rollfit.core.wire import Json

# The mark that transformers puts where an open message ends. Its wording and its trailing space
# matter, since a template may trim it or print it twice.
_OPEN_END = "CONTINUE_FINAL_MESSAGE_TAG "


_DICT_ATTRIBUTES = frozenset(dir(dict))
# Attributes that Jinja's sandbox allows on every object of exactly this type.
_HARMLESS = {
    dict: frozenset({"get", "items", "keys", "values"}),
    str: frozenset(
        {"endswith", "lstrip", "replace", "rsplit", "rstrip", "split", "startswith", "strip"}
    ),
    LoopContext: frozenset({"first", "index", "index0", "last", "length", "nextitem", "previtem"}),
}
_LONGEST_REMEMBERED = 8192
# What json.dumps(ensure_ascii=False) builds on every call, which takes longer than most values do.
_encode_json = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
    *(None, json.JSONEncoder().default, json.encoder.encode_basestring),
    *(None, ": ", ", ", False, False, True),
)


class ChatTemplate:
    def __init__(self, source: str) -> None:
        sandbox = Sandbox()
        try:
            self.tree = sandbox.parse(source)
            self._compiled = sandbox.from_string(source)
        except TemplateSyntaxError as error:
            raise UncountableError(
                f"the chat template is not valid Jinja (line {error.lineno}: {error.message})"
            ) from None

    def render(self, messages: list[Json], variables: Json) -> str:
        variables = {**variables, "messages": messages}
        if not variables.pop("continue_final_message"):
            return self._render(variables)
        if variables["add_generation_prompt"]:
            raise UncountableError("continue_final_message needs add_generation_prompt: false")
        final = deepcopy(messages[-1])
        variables["messages"] = [*messages[:-1], final]
        if isinstance(final["content"], str):
            final["content"] += _OPEN_END
        else:
            final["content"][-1]["text"] += _OPEN_END
        text = self._render(variables)
        end = text.rindex(_OPEN_END.strip())
        if text.startswith(_OPEN_END, end):
            return text[:end]
        return text[:end].rstrip()  # the template trims its messages

    def _render(self, variables: Json) -> str:
        pieces = self._compiled.root_render_func(self._compiled.new_context(variables))
        return "".join(abandoning.checked(pieces))


class Sandbox(ImmutableSandboxedEnvironment):
    """The environment that chat templates expect, with short cuts through Jinja's slowest checks.

    Each override answers only where the base class is sure to give the same answer.
    """

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        self.filters["tojson"] = _tojson
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = _strftime_now

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind is Namespace and not attribute.startswith("_"):
            value = getattr(obj, attribute, None)
            if value is not None and not callable(value):
                return value
        elif attribute in _HARMLESS.get(kind, ()):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if type(obj) is list and type(argument) is int and 0 <= argument < len(obj):
            return obj[argument]
        if type(obj) is dict and type(argument) is str:
            if argument in obj:
                return obj[argument]
            if argument not in _DICT_ATTRIBUTES:
                return self.undefined(obj=obj, name=argument)
        return super().getitem(obj, argument)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is Macro:
            args = (context.eval_ctx, *args)
        elif type(function) is not BuiltinMethodType or type(function.__self__) not in (str, dict):
            return super().call(context, function, *args, **kwargs)
        # Jinja adds these two for functions that take its context, which these never do.
        kwargs.pop("_loop_vars", None)
        kwargs.pop("_block_vars", None)
        return function(*args, **kwargs)


class _Generation(Extension):
    """{% generation %} marks the assistant's text for training, and adds nothing to a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this neither sorts keys nor escapes HTML."""
    if not ensure_ascii and separators is None and not sort_keys:
        text = "".join(_encode_json(value, 0))
        if indent is None:
            return text
        if len(text) <= _LONGEST_REMEMBERED:
            return _indented(text, indent)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@functools.lru_cache(maxsize=256)
def _indented(text: str, indent: int | str) -> str:
    """Indenting is done in slow Python, and Llama's templates indent every tool on every turn."""
    return json.dumps(json.loads(text), ensure_ascii=False, indent=indent)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)
