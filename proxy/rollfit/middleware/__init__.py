"""What runs inside vLLM, with `vllm serve --middleware rollfit.middleware.Middleware`.

It lets a chat give its prompt as ids, and go on with a reply that was aborted. vLLM's own parsers
read the whole reply, so there is no code here for any model. core/middleware.py has the fields.

chat       reads those fields, and replaces the prompt
going_on   makes one reply of the earlier tokens and the new ones
experts    cuts the routed experts to those that are new, and puts them into streams
shortcuts  spares the server work on every token
adapter    lists the LoRA adapter that verl has loaded

These use private parts of vLLM, so the server does not start unless a trial of them passes. All of
this needs only vLLM's own requirements.
"""

from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from rollfit import __version__
from rollfit.core.middleware import FLAG, PATH, Announcement

_ANNOUNCEMENT = msgspec.json.encode(Announcement(__version__))


class Middleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._start(scope, receive, send)
        elif scope["type"] == "http" and (scope["method"], scope["path"]) == ("GET", PATH):
            await Response(_ANNOUNCEMENT, media_type="application/json")(scope, receive, send)
        else:
            if scope["path"].startswith("/v1/"):
                from rollfit.middleware.adapter import list_if_loaded  # which imports vLLM

                models = scope["app"].state.openai_serving_models
                await list_if_loaded(models, is_call=scope.get("method") == "POST")
            await self._app(scope, receive, send)

    async def _start(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await _install(scope["app"].state)
        except Exception as error:
            # uvicorn would take an exception for an app that needs no start, and serve on.
            await receive()
            await send({"type": "lifespan.startup.failed", "message": _does_not_fit(error)})
        else:
            await self._app(scope, receive, send)


async def _install(state: Any) -> None:
    from rollfit.middleware import chat, experts, shortcuts  # which import vLLM

    shortcuts.install()
    await chat.Chat(state.openai_serving_chat).install()
    experts.Experts(state.openai_serving_chat, "create_chat_completion").install()
    experts.Experts(state.openai_serving_completion, "create_completion").install()
    experts.keep_routes_in_merged_results()


def _does_not_fit(error: Exception) -> str:
    return (
        f"rollfit {__version__}'s middleware does not work in this server "
        f"({type(error).__name__}: {error}). It needs vLLM 0.24 to 0.36, serving a chat model "
        f"with its tokenizer. Use one of those, upgrade rollfit, or leave out {FLAG}."
    )
