"""The fake vLLM with a Qwen template, which samples each scripted reply as a Qwen model would.

POST /fake/config {"models": [card]} loads the model in the card's `root`. With {"asides": {cue:
text}}, a call whose last user message holds the cue gets that text, and the script waits.

GET /served gives the prompt and the reply of every call since the last reset: the truth that rows
are checked against.
"""

import argparse
import asyncio
import functools
import json

from aiohttp import web
from transformers import AutoTokenizer

from tests.support.fake_vllm import Fake

END = "<|im_end|>"
UNSCRIPTED = {"status": 400, "body": {"error": {"message": "The script has no more replies."}}}

load = functools.cache(AutoTokenizer.from_pretrained)


class Qwen(Fake):
    def __init__(self):
        self.defaults = {"version": "0.35.0", "api_key": None, "tokenize": True, "models": []}
        self.changed = asyncio.Event()
        self.reset()
        self.running, self.connections = 0, set()

    def reset(self):
        super().reset()
        self.served = []

    def cards(self):
        return self.config["models"]

    @property
    def tokenizer(self):
        return load(self.cards()[0]["root"])

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, token):
        return self.tokenizer.decode([token])

    def render(self, body, **options):
        # vLLM hands over a list of parts only to a template that loops over one.
        separator = "" if "render_content" in self.tokenizer.chat_template else "\n"
        messages = [_as_vllm_parses(message, separator) for message in body["messages"]]
        return self.tokenizer.apply_chat_template(
            _without_developer(messages),
            tools=[_tool(tool["function"]) for tool in body.get("tools") or []] or None,
            tokenize=False,
            **{name: body[name] for name in ["reasoning_effort"] if name in body},
            **body.get("chat_template_kwargs", {}),
            **options,
        )

    def prompts(self, body):
        return [self.given_ids(body) or self.encode(self.render(body, add_generation_prompt=True))]

    def sample(self, script, room):
        """The reply's tokens are what the template writes for it, up to the end of its turn."""
        if "request" not in script:
            return super().sample(script, room)
        text, calls = script.get("text", ""), script.get("tool_calls")
        reply = {"role": "assistant", "content": text, "reasoning": script.get("reasoning")}
        reply["tool_calls"] = [{"function": call} for call in calls or []]
        question = {"role": "user", "content": "?"}
        before = self.render({"messages": [question]}, add_generation_prompt=True)
        after = self.render({"messages": [question, reply]})
        assert after.startswith(before)
        ids = self.encode(after[len(before) : after.rindex(END) + len(END)])
        assert len(ids) <= room, "the gateway left the reply no room"
        pieces = [text] + [""] * (len(ids) - 1)
        (prompt,) = self.prompts(script["request"])
        turn = {"text": self.tokenizer.decode(prompt), "prompt": prompt, "reply": ids}
        self.served.append({**turn, "is_scripted": "is_aside" not in script})
        return ids, pieces, [-0.5] * len(ids), calls, "tool_calls" if calls else "stop"

    async def answer(self, request, body, script):
        if request.headers.get("x-request-id", "").startswith("rollfit-probe-"):
            return await super().answer(request, body, script)
        asked = [str(each.get("content")) for each in body["messages"] if each["role"] == "user"]
        for cue, text in self.config.get("asides", {}).items():
            if cue in asked[-1]:
                self.script.extendleft([script] if script else [])
                script = {"text": text, "is_aside": True}
        return await super().answer(request, body, {**(script or UNSCRIPTED), "request": body})

    async def other(self, request):
        if request.path == "/served":
            return web.json_response(self.served)
        return await super().other(request)


def _as_vllm_parses(message, separator):
    content = message.get("content") or ""
    if isinstance(content, list):
        separator = "\n" if message["role"] == "tool" else separator
        content = separator.join(part["text"] for part in content if part["text"])
    parsed = {"role": message["role"], "content": content}
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        parsed["reasoning_content"] = reasoning
    if calls := message.get("tool_calls"):
        functions = [call["function"] for call in calls]
        parsed["tool_calls"] = [
            {"function": {"name": each["name"], "arguments": json.loads(each["arguments"])}}
            for each in functions
        ]
    return parsed


def _without_developer(messages):
    """No Qwen template has that role, so vLLM merges all the instructions at the front."""
    if all(message["role"] != "developer" for message in messages):
        return messages
    roles = ("system", "developer")
    texts = [message["content"] for message in messages if message["role"] in roles]
    rest = [message for message in messages if message["role"] not in roles]
    return [{"role": "system", "content": "\n\n".join(texts)}, *rest]


def _tool(function):
    known = {name: function.get(name) for name in ("name", "description", "parameters")}
    if function.get("strict") is not None:
        known["strict"] = function["strict"]
    return {"type": "function", "function": known}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, required=True)
    app = web.Application(client_max_size=1 << 26)
    app.router.add_route("*", "/{path:.*}", Qwen().route)
    port = parser.parse_args().port
    web.run_app(app, host="127.0.0.1", port=port, shutdown_timeout=0.1, access_log=None)


if __name__ == "__main__":
    main()
