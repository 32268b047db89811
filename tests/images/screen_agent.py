"""An agent that gets a screenshot from a tool on every turn, in the words of each API."""

from tests.support.tiny_vision import NAME, part

PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
TASK = "Open the settings."


def text(api, words):
    return {"type": "input_text" if api == "responses" else "text", "text": words}


def image(api, file):
    url = part(file)["image_url"]["url"]
    if api == "responses":
        return {"type": "input_image", "image_url": url}
    if api == "messages":
        kind, _, data = url.removeprefix("data:").partition(";base64,")
        return {"type": "image", "source": {"type": "base64", "media_type": kind, "data": data}}
    return part(file)


def exchange(api, turn, file):
    """A call of the tool, and its result."""
    name, shown = f"call{turn}", [text(api, f"Screen {turn}"), image(api, file)]
    if api == "responses":
        call = {"type": "function_call", "call_id": name, "name": "click", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": name, "output": shown}]
    if api == "messages":
        call = {"type": "tool_use", "id": name, "name": "click", "input": {}}
        result = {"type": "tool_result", "tool_use_id": name, "content": shown}
        return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    call = {"id": name, "type": "function", "function": {"name": "click", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": name, "content": shown}
    return [{"role": "assistant", "tool_calls": [call]}, result]


def history(files, api="chat"):
    """The first file is the task's."""
    items = [{"role": "user", "content": [text(api, TASK), image(api, files[0])]}]
    for turn, file in enumerate(files[1:], 1):
        items += exchange(api, turn, file)
    return items


def ask(gateway, items, api="chat", rollout="r", **fields):
    names = ("input", "max_output_tokens") if api == "responses" else ("messages", "max_tokens")
    body = {"model": NAME, **dict(zip(names, (items, 2), strict=True)), **fields}
    return gateway.post(f"/rollouts/{rollout}{PATHS[api]}", json=body)


def play(gateway, files, api="chat", rollout="r"):
    """One call for each file. Returns the records."""
    for turn in range(len(files)):
        ask(gateway, history(files[: turn + 1], api), api, rollout).raise_for_status()
    return gateway.calls(len(files), rollout_id=rollout)
