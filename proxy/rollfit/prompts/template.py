"""A Jinja chat template, run as transformers runs it."""

from copy import deepcopy

from jinja2 import TemplateSyntaxError

from rollfit.core import abandoning
from rollfit.core.errors import UncountableError
from rollfit.core.wire import Json
from rollfit.prompts.sandbox import Sandbox

# The mark that transformers puts where an open message ends. Its wording and its trailing space
# matter, since a template may trim it or print it twice.
_OPEN_END = "CONTINUE_FINAL_MESSAGE_TAG "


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
