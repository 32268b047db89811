"""Under --store-text, a request names its images, and the store has each of them once."""

import base64
import json

import pytest

from rollfit.review.export.lines import Export
from rollfit.review.reading.stores import Stores
from rollfit.store.reader import Reader
from tests.review.test_view import viewing, whole
from tests.support.screens import name_of, screenshot
from tests.support.servers import MODEL

FILES = [screenshot(f"kept {number}") for number in range(2)]
SENT = [base64.b64encode(file).decode() for file in FILES]
KEPT = [f"sha256:{name_of(file)}" for file in FILES]


def url(data):
    return f"data:image/png;base64,{data}"


def chat(first, second):
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    first, second = ({"type": "image_url", "image_url": {"url": url(it)}} for it in (first, second))
    messages = [
        {"role": "user", "content": [first]},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": [second]},
    ]
    return "chat/completions", {"messages": messages}


def responses(first, second):
    first, second = ({"type": "input_image", "image_url": url(it)} for it in (first, second))
    items = [
        {"role": "user", "content": [first]},
        {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": [second]},
    ]
    return "responses", {"input": items}


def messages(first, second):
    source = {"type": "base64", "media_type": "image/png"}
    first, second = ({"type": "image", "source": source | {"data": it}} for it in (first, second))
    use = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [second]}
    turns = [("user", first), ("assistant", use), ("user", result)]
    history = [{"role": role, "content": [block]} for role, block in turns]
    return "messages", {"max_tokens": 16, "messages": history}


def ask(agent, route, body, rollout="r"):
    prefix = f"/rollouts/{rollout}" if rollout else ""
    return agent.post(f"{prefix}/v1/{route}", json={"model": MODEL, **body})


def files_in(store):
    with Reader(store) as reader:
        return [reader.file(name_of(file)) for file in FILES]


@pytest.mark.parametrize("api", [chat, responses, messages])
@pytest.mark.parametrize("rollout", ["r", None])
def test_the_text_is_as_it_was_asked_with_a_name_for_each_image(serve, tmp_path, api, rollout):
    agent = serve(store=tmp_path / "s.db", store_text=True)
    ask(agent, *api(*SENT), rollout).raise_for_status()
    assert agent.call()["request"] == {"model": MODEL, **api(*KEPT)[1]}
    assert files_in(tmp_path / "s.db") == FILES
    with Stores([tmp_path / "s.db"]) as stores:
        lines = list(Export(stores, None, None, None, None).lines())
    assert [line.get("base64") for line in lines] == [*SENT, None]


def test_without_its_text_a_call_with_no_rollout_keeps_no_file(serve, tmp_path):
    ask(serve(store=tmp_path / "s.db"), *chat(*SENT), rollout=None).raise_for_status()
    assert files_in(tmp_path / "s.db") == [None, None]
    with viewing(tmp_path / "s.db") as client:
        assert "damage" not in whole(client, "/call?cursor=1")


def test_a_broken_image_and_a_quoted_one_stay_text_and_the_other_is_shown(serve, tmp_path):
    agent = serve(store=tmp_path / "s.db", store_text=True)
    route, body = chat(SENT[0], SENT[1][:200])
    quote = {"role": "user", "content": url(SENT[0])}
    assert ask(agent, route, {"messages": [*body["messages"], quote]}).status_code == 400
    _, kept = chat(KEPT[0], SENT[1][:200])
    assert agent.call()["request"]["messages"] == [*kept["messages"], quote]
    with viewing(tmp_path / "s.db") as client:
        assert f'<img src="/image?sha256={name_of(FILES[0])}' in whole(client, "/rollout?id=r")
        assert client.get(f"/image?sha256={name_of(FILES[0])}").status_code == 200


def test_a_chat_whose_images_were_all_cut_is_left_out_of_messages(serve, tmp_path):
    agent = serve(store=tmp_path / "s.db", store_text=True, max_prompt_tokens=150)
    image = {"type": "image_url", "image_url": {"url": url(SENT[0])}}
    history = [{"role": "user", "content": "Go."}]
    ask(agent, "chat/completions", {"messages": history})
    for content in ([image], "word " * 200):
        history += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": content}]
    ask(agent, "chat/completions", {"messages": history})
    assert agent.calls(2)[-1]["images"] == []
    assert files_in(tmp_path / "s.db") == [FILES[0], None]
    agent.finish("r", reward=1)
    with Stores([tmp_path / "s.db"]) as stores:
        export = Export(stores, "messages", None, None, None)
        assert "image" not in json.dumps(list(export.lines()))
        assert "left out as images_cut: 1" in " ".join(export.remarks())
