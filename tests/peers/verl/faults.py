"""Middleware for the real vLLM, which otherwise has no way to fail one chosen call."""

import json

FATAL_LIMIT = 7  # a call with this `max_tokens` gets a 500


class FailOnRequest:
    def __init__(self, app):
        self._app = app

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        messages = [await receive()]
        while messages[-1].get("more_body"):
            messages.append(await receive())
        body = json.loads(b"".join(message.get("body", b"") for message in messages) or "{}")
        if FATAL_LIMIT in (body.get("max_tokens"), body.get("max_completion_tokens")):
            await send({"type": "http.response.start", "status": 500})
            return await send({"type": "http.response.body", "body": b"The engine is dead."})

        async def receive_again():
            return messages.pop(0) if messages else await receive()

        return await self._app(scope, receive_again, send)
