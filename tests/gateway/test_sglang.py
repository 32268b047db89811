"""What the gateway does for SGLang servers that tests/peers/sglang cannot start on a CPU."""

import json

import httpx
import pytest

from rollfit.core.errors import ConfigError
from tests.images.screen_agent import exchange
from tests.support.servers import wait_for
from tests.support.tiny_vision import picture
from tests.support.words import user

UPSTREAM = "http://127.0.0.1:9"  # never dialled: the transport answers


class Server:
    """It counts every prompt as `tokens`, and has no tokenizer that can be loaded."""

    def __init__(self, version="1.0.1", owner="sglang"):
        self.version, self.owner = version, owner
        self.tokens = 3
        self.bodies = []

    def __call__(self, request):
        match request.url.path:
            case "/v1/models":
                base = {"id": "base", "root": "base", "owned_by": self.owner, "max_model_len": 512}
                answer = {"data": [base, {"id": "lora", "root": "/lora", "parent": "base"}]}
            case "/server_info" if self.version:
                answer = {"version": self.version, "max_req_input_len": 394}
                answer |= {"model_path": "/model", "tokenizer_path": "/absent"}
            case "/tokenize":
                answer = {"count": self.tokens}
            case "/v1/chat/completions":
                self.bodies.append(json.loads(request.content))
                choice = {"message": {"content": "a"}, "finish_reason": "stop"}
                answer = {"choices": [choice], "usage": {"prompt_tokens": self.tokens}}
            case _:
                return httpx.Response(404)
        return httpx.Response(200, stream=httpx.ByteStream(json.dumps(answer).encode()))


@pytest.fixture
def behind(serve):
    def start(server, **flags):
        flags.setdefault("tokenizer", "/absent")
        return serve(UPSTREAM, transport=httpx.MockTransport(server), **flags)

    return start


def first_model(gateway):
    return gateway.get("/rollfit/status").json()["models"][0]


def test_a_release_with_no_ids_is_told_so_before_any_call(behind, caplog):
    gateway = behind(Server("0.5.12"))
    assert "SGLang 0.5.12 gives no token ids, so no call to it can be trained on" in caplog.text
    assert gateway.chat(model="base").status_code == 200
    assert "reply_ids_missing" in gateway.call()["notes"]


@pytest.mark.parametrize(
    ("name", "forwarded", "is_adapter"),
    [
        ("gpt-4o", "gpt-4o", False),
        ("lora", "base:lora", True),
        ("base:lora", "base:lora", True),
        ("other:lora", "base:lora", True),
    ],
)
def test_every_name_is_fitted_and_an_adapters_reaches_it(behind, name, forwarded, is_adapter):
    server = Server()
    gateway = behind(server)
    gateway.chat(model=name, max_tokens=1000).raise_for_status()
    (body,) = server.bodies
    assert (body["model"], body["max_tokens"]) == (forwarded, 397)
    call = gateway.call()
    assert (call["model"], call["base_model"], call["is_adapter"]) == (name, "/model", is_adapter)


def test_a_router_that_hides_it_takes_the_flag(behind):
    assert first_model(behind(Server(owner="router")))["engine"] == "vllm"
    assert first_model(behind(Server(owner="router"), engine="sglang"))["window"] == 400


def test_a_server_that_was_too_busy_to_describe_itself_is_asked_again(behind):
    server = Server(version=None)
    gateway = behind(server)
    assert first_model(gateway)["window"] == 512
    server.version = "1.0.1"
    wait_for(lambda: first_model(gateway)["window"] == 400)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/judge/v1/chat/completions"])
@pytest.mark.parametrize("tokens", [395, 600])
def test_an_agent_that_compacts_is_told_the_length_that_can_be_served(behind, tokens, path):
    server = Server()
    server.tokens = tokens
    reply = behind(server, on_overflow="error").chat(model="base", max_tokens=1, path=path)
    assert "maximum context length is 394 tokens" in reply.json()["error"]["message"]
    assert server.bodies == []


def test_routed_experts_are_refused_and_no_agent_can_ask_for_them(behind):
    server = Server()
    behind(server).chat(model="base", return_routed_experts=True).raise_for_status()
    assert "return_routed_experts" not in server.bodies[-1]

    sent = len(server.bodies)
    gateway = behind(server, routed_experts=True)
    gateway.chat(model="base", rollout="r")
    call = gateway.call()
    assert (call["drop_reason"], call["upstream"]) == ("misconfigured", None)
    assert "--routed-experts is set, but rollfit cannot read SGLang's" in call["message"]
    assert not [body for body in server.bodies[sent:] if body.get("messages") == [user("Hi.")]]

    with pytest.raises(ConfigError, match="only with vLLM"):
        behind(server, routed_experts=True, engine="sglang")


def test_images_that_it_may_sort_with_their_tool_results_are_noted_as_altered(behind):
    calls, results = zip(*(exchange("chat", turn, picture(turn)) for turn in range(3)), strict=True)
    reply = {"role": "assistant", "tool_calls": [each["tool_calls"][0] for each in calls]}
    first, second, text = *results[:2], results[2] | {"content": "Done."}
    gateway = behind(Server())
    for count, (rest, is_altered) in enumerate(
        [
            ([first, second, text], False),
            ([text, first, second], False),
            ([second, text, reply, first], False),
            ([second, text, first], True),
            ([second, first, reply, first, second], True),
        ],
        1,
    ):
        gateway.chat([user("Go."), reply, *rest], model="base").raise_for_status()
        assert ("altered_image" in gateway.calls(count)[-1]["notes"]) == is_altered
