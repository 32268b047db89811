"""What the user has said about how the server makes its prompts."""

from typing import Literal, NamedTuple

from rollfit.core.wire import Json

ContentFormat = Literal["auto", "string", "openai"]


class PromptOptions(NamedTuple):
    chat_template: str | None = None
    template_kwargs: Json | None = None
    content_format: ContentFormat = "auto"
    trust_remote_code: bool = False
