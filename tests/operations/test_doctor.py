"""Each failure is brought about in a running rollfit or its upstream, and names its remedy."""

import json
import re

import msgspec
import numpy as np
import pytest

from rollfit import __version__, versions
from rollfit.core.record import Call, Choice
from rollfit.core.sampling import NEUTRAL
from rollfit.doctor import sampling, setup
from rollfit.doctor.sampling import SamplerChecks
from rollfit.doctor.session import ModelStatus, Status, UpstreamStatus
from rollfit.doctor.setup import Trainer
from rollfit.engines.vllm.engine import Vllm
from rollfit.prompts.pretrained import stated_defaults
from tests.support.servers import MODEL, WINDOW, fetch, free_port, rollfit, wait_for
from tests.support.tiny_model import DEFAULTS

CAPS = ["--max-prompt-tokens", 384, "--max-response-tokens", 64]
CHECKS = "gateway,upstream,window,middleware,profile,counts,ids, plain,ids, streamed,overflow"
CHECKS += ",logprobs,defaults,token-in"
OURS = {versions.HEADER: __version__}
slow = pytest.mark.slow


@pytest.fixture
def doctor(command):
    """Gives the exit status, and each check's level and text."""

    def doctor(gateway, *flags):
        status, text = command("doctor", "--url", getattr(gateway, "url", gateway), *flags)
        lines = re.findall(r"^(ok|warn|FAIL) +(.{14}) (.*(?:\n +Remedy: .*)?)", text, re.M)
        return status, {name.strip(): (level, said) for level, name, said in lines}

    return doctor


@pytest.fixture
def upstream(stand_in):
    yield stand_in
    fetch(stand_in.url + "/fake/reset", {})


@pytest.fixture(scope="module")
def gateway(stand_in, tmp_path_factory):
    with rollfit(stand_in.url, tmp_path_factory.mktemp("doctor") / "store.db", *CAPS) as server:
        yield server


def failed(result, check, *phrases):
    status, findings = result
    assert [name for name, (level, _) in findings.items() if level == "FAIL"] == [check]
    assert status == 1
    for phrase in ("Remedy: ", *phrases):
        assert phrase in findings[check][1]


def says(finding, level, *phrases):
    assert finding[0] == level
    for phrase in phrases:
        assert phrase in " ".join(filter(None, finding[1:]))


def test_a_sound_set_up_on_real_vllm_passes_cheaply_and_trains_nothing(doctor, vllm_url, tmp_path):
    caps = ["--max-prompt-tokens", 4096, "--max-response-tokens", 512]
    pin = ["--sampling", '{"temperature": 1}']
    with rollfit(vllm_url, tmp_path / "store.db", *caps, *pin) as gateway:
        status, findings = doctor(gateway, *caps, "--timeout", 600)
        calls = fetch(gateway.url + "/rollfit/calls")["calls"]
    assert {level for level, _ in findings.values()} == {"ok"}
    assert (status, ",".join(findings)) == (0, CHECKS)
    says(findings["logprobs"], "ok", "Raw")
    says(findings["defaults"], "ok", "Neutral")
    assert {(call["mode"], call["sampling_pinned"]) for call in calls} == {("val", False)}
    assert calls[3]["placeholder"] and calls[3]["prompt_tokens_original"] > WINDOW
    assert sum((call["prompt_tokens"] or 0) + call["reply_tokens"] for call in calls) < 1000


def test_processed_logprobs_and_qwens_defaults_on_real_vllm(doctor, tiny, tmp_path):
    tiny.load(tiny.weights(seed=0))
    with rollfit(tiny.url, tmp_path / "store.db") as gateway:
        status, findings = doctor(gateway)
    assert status == 0
    says(findings["logprobs"], "ok", "Processed")
    stated = "temperature 0.7, top_p 0.8, top_k 20, repetition_penalty 1.05"
    says(findings["defaults"], "warn", "Not neutral", stated, "--generation-config vllm")


@slow
def test_with_require_open_it_opens_and_finishes_a_run_of_its_own(doctor, upstream, tmp_path):
    flags = ["--require-open", "--admin-key", "admin", "--sampling", '{"temperature": 0.7}']
    (tmp_path / "generation_config.json").write_text('{"top_k": 20}')
    adapter = {"id": "adapter", "parent": "base", "root": "elsewhere"}
    base = {"id": "base", "root": str(tmp_path), "max_model_len": 512}
    fetch(upstream.url + "/fake/config", {"models": [base, adapter]})
    flags += ["--tokenizer", MODEL]
    with rollfit(upstream.url, tmp_path / "store.db", *flags) as gateway:

        def read(path):
            return fetch(f"{gateway.url}/rollfit/{path}", headers={"authorization": "Bearer admin"})

        status, findings = doctor(gateway, "--admin-key", "admin", "--model", "adapter")
        calls = read("calls")["calls"]
        own = read("rollouts?run=rollfit-doctor")["rollouts"]
        assert read("rollouts")["rollouts"] == []
    assert (status, ",".join(findings)) == (0, CHECKS)
    says(findings["logprobs"], "warn", "Raw", "pins temperature 0.7")
    says(findings["defaults"], "ok", "Not known", "has top_k 20")
    assert {rollout["mode"] for rollout in own} == {"val"}
    assert [call["id"] for r in own for call in r["calls"]] == [call["id"] for call in calls]
    assert not any(call["sampling_pinned"] for call in calls)


def refusal(status, message):
    return {"status": status, "body": {"error": {"message": message}}}


NO_PARSER = '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'
FAULTS = [
    ([refusal(400, NO_PARSER)], "counts", ["--tool-call-parser", "--no-tools"]),
    ([refusal(400, "Roles must alternate\x1b[2J")], "counts", ["Roles must", "--chat-template"]),
    ([refusal(401, "Unauthorized")], "counts", ["--upstream-key"]),
    ([{}, refusal(500, "Engine died")], "ids, plain", ["upstream_error", "vLLM's log"]),
    ([{}, {"no_ids": True}], "ids, plain", ["no prompt ids", "vLLM 0.13"]),
    ([{}, {"finish_reason": "abort"}], "ids, plain", ["aborted", "resume vLLM"]),
    ([{}, {}, {"completion_tokens": 9}], "ids, streamed", ["bad_output", "vLLM 0.13"]),
    ([{"delay": 60}], "counts", ["--timeout"]),
]


@slow
@pytest.mark.parametrize(("script", "check", "phrases"), FAULTS)
def test_a_fault_upstream_fails_its_own_check(doctor, gateway, upstream, script, check, phrases):
    fetch(upstream.url + "/fake/script", script)
    result = doctor(gateway, "--timeout", 5 if "--timeout" in phrases else 60)
    failed(result, check, *phrases)
    assert "\x1b" not in result[1][check][1]


@slow
def test_no_tools_sends_none(doctor, gateway, upstream):
    assert doctor(gateway, "--no-tools")[0] == 0
    requests = fetch(upstream.url + "/fake/state")["requests"]
    assert {"tools" in request["body"] for request in requests} == {False}


@slow
def test_a_server_that_refuses_the_sampling_probes_only_gets_warnings(doctor, gateway, upstream):
    fetch(upstream.url + "/fake/script", [{}, {}, {}, refusal(400, "No top_k"), {"no_ids": True}])
    status, findings = doctor(gateway)
    assert status == 0
    says(findings["logprobs"], "warn", "not known", "No top_k")
    says(findings["defaults"], "warn", "Not known", "ids")


@slow
def test_a_paused_gateway_a_wrong_model_and_wrong_addresses(doctor, gateway, upstream):
    fetch(gateway.url + "/rollfit/pause", {})
    paused = doctor(gateway)
    fetch(gateway.url + "/rollfit/resume", {})
    failed(paused, "gateway", "/rollfit/resume")
    failed(doctor(gateway, "--model", "other"), "window", MODEL)
    failed(doctor(gateway, "--max-prompt-tokens", 256), "profile", "--max-prompt-tokens 256")
    failed(doctor(upstream), "gateway", "not vLLM's")
    failed(doctor(f"http://127.0.0.1:{free_port()}"), "gateway", "Start `rollfit serve`")


@slow
def test_keys_and_an_overflow_that_gets_an_error(doctor, upstream, tmp_path, monkeypatch):
    keys = ["--admin-key", "canary-admin", "--api-key", "canary-agent", "--on-overflow", "error"]
    with rollfit(upstream.url, tmp_path / "store.db", *keys) as gateway:
        failed(doctor(gateway), "gateway", "--admin-key")
        monkeypatch.setenv("ROLLFIT_ADMIN_KEY", "canary-admin")
        status, findings = doctor(gateway, "--api-key", "canary-wrong")
        assert status == 1
        assert "--api-key" in findings["counts"][1]
        assert "canary" not in str(findings)
        status, findings = doctor(gateway.url + "/v1", "--api-key", "canary-agent")
    assert (status, findings["overflow"][0]) == (0, "warn")
    assert "--on-overflow placeholder" in findings["overflow"][1]


@slow
def test_upstreams_that_are_down_or_state_no_window(doctor, upstream, tmp_path):
    dead = f"http://127.0.0.1:{free_port()}"
    with rollfit(dead, tmp_path / "store.db", ready="/health") as gateway:

        def use(*urls):
            fetch(gateway.url + "/rollfit/upstreams", {"upstreams": urls}, method="PUT")

        failed(doctor(gateway), "upstream", "1 of 1 down", "--upstream")
        fetch(upstream.url + "/fake/config", {"models": None})
        use(upstream.url)
        failed(doctor(gateway), "window", "--max-model-len and --tokenizer", "--upstream-key")
        fetch(upstream.url + "/fake/reset", {})
        use(upstream.url, dead)
        failed(doctor(gateway), "upstream", "1 of 2 down", dead)


@slow
def test_a_template_that_differs_from_the_servers(doctor, upstream, tmp_path):
    template = tmp_path / "other.jinja"
    template.write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    with rollfit(upstream.url, tmp_path / "store.db", "--chat-template", template) as gateway:
        failed(doctor(gateway), "counts", "differs", "--chat-template")
        status, findings = doctor(gateway)  # rollfit has turned to the server by now
        assert (status, findings["counts"][0]) == (0, "warn")


@slow
def test_a_model_that_nobody_can_count(doctor, upstream, tmp_path):
    card = {"id": "alias", "root": str(tmp_path / "absent"), "max_model_len": 512}
    fetch(upstream.url + "/fake/config", {"models": [card], "tokenize": False})
    with rollfit(upstream.url, tmp_path / "store.db") as gateway:
        failed(doctor(gateway), "counts", "--tokenizer")
        fetch(upstream.url + "/fake/config", {"max_model_len": 4096})  # more than it states
        level, said = doctor(gateway)[1]["overflow"]
    assert level == "FAIL"
    assert "--max-model-len" in said


@slow
def test_an_open_breaker(doctor, gateway, upstream):
    body = {"model": MODEL, "messages": [{"role": "user", "content": "word " * 400}]}

    def opened():
        for _ in range(32):
            fetch(gateway.url + "/v1/chat/completions", body)
        return fetch(gateway.url + "/rollfit/status")["breaker_open"]

    wait_for(opened, 120)
    result = doctor(gateway)
    fetch(gateway.url + "/rollfit/breaker/reset", {})
    failed(result, "gateway", "/rollfit/breaker/reset")


SOUND = Status("0", False, False, "auto", 400, 100, "placeholder", [], [])


def test_a_failing_replica_fails():
    replicas = [UpstreamStatus("well", True), UpstreamStatus("hung", True, failing=True)]
    failing = setup.upstream(msgspec.structs.replace(SOUND, upstreams=replicas))
    assert failing[:2] == ("FAIL", "1 of 2 answer, but fail their calls: hung.")


@pytest.mark.parametrize(
    ("changes", "trainer", "level", "phrase"),
    [
        ({}, Trainer("agl-0", 400, 100), "ok", "prompt cap 400"),
        ({}, Trainer("agl-1", 450, 200), "ok", "prompt cap 400"),
        ({}, Trainer("agl-0", 450), "ok", "prompt cap 400"),
        ({}, Trainer(None, 400, 50), "FAIL", "--max-response-tokens 50"),
        ({"max_prompt_tokens": None}, Trainer(None, 400), "FAIL", "--max-prompt-tokens 400"),
        ({"max_prompt_tokens": None}, Trainer(), "warn", "--max-prompt-tokens N"),
        ({"max_response_tokens": 200}, Trainer(), "warn", "--max-model-len 600"),
        ({"trainer": "generic"}, Trainer("agl-0"), "FAIL", "--trainer agl-0"),
        ({"on_overflow": "error"}, Trainer("agl-0"), "FAIL", "--on-overflow placeholder"),
    ],
)
def test_the_profile_against_the_caps(changes, trainer, level, phrase):
    (finding,) = setup.profile(
        msgspec.structs.replace(SOUND, **changes), 512, trainer, Vllm.wording
    )
    assert finding.level == level
    assert phrase in f"{finding.message} {finding.remedy}"


class Simulated:
    """A session with a server that draws from made-up logits as vLLM would."""

    def __init__(self, mode="raw", defaults=None, *, spread=1.5, noise=0.0, seeded=True, root=None):
        self.mode, self.defaults, self.root = mode, defaults or {}, root
        self.spread, self.noise, self.seeded = spread, noise, seeded
        self.random = np.random.default_rng(0)

    def chat(self, body):
        fields = NEUTRAL | self.defaults | body
        choices = [self.reply(fields, index) for index in range(body["n"])]
        return Call(id="1", choices=choices)

    def base_model(self, name):
        return self.root or name

    def reply(self, fields, index):
        dice = self.random
        if self.seeded and "seed" in fields:
            dice = np.random.default_rng(fields["seed"] + index)
        ids, logprobs = [], []
        for _ in range(fields["max_tokens"]):
            logits = np.random.default_rng([1, *ids]).normal(0, self.spread, 100)
            logits += self.random.normal(0, self.noise, 100)
            processed = logits / (fields["temperature"] or 1)
            if fields["top_k"] > 0:
                processed[processed < np.sort(processed)[-fields["top_k"]]] = -np.inf
            token = np.argmax(processed + dice.gumbel(size=100) * (fields["temperature"] > 0))
            given = processed if self.mode == "processed" else logits
            if self.mode != "logits":
                given = given - np.logaddexp.reduce(given)
            ids.append(int(token))
            logprobs.append(float(given[token]))
        return Choice(index=index, token_ids=ids, logprobs=logprobs)


def check(which, server, pin=None):
    status = msgspec.structs.replace(SOUND, sampling=pin)
    return which(SamplerChecks(server, "absent/model"), status, Vllm.wording)


@pytest.mark.parametrize("noise", [0, 0.02])
@pytest.mark.parametrize(
    ("mode", "pin", "level", "phrases"),
    [
        ("raw", None, "warn", ["Raw", "--logprobs-mode processed_logprobs", "--sampling"]),
        ("raw", {}, "ok", ["Raw"]),
        ("raw", {"temperature": 1.0, "top_k": 0, "seed": 3}, "ok", ["Raw"]),
        ("raw", {"temperature": 0.7}, "warn", ["Raw", "pins temperature 0.7", "--logprobs-mode"]),
        ("raw", {"temperature": 1, "top_p": 0.9}, "warn", ["Raw", "pins top_p 0.9"]),
        ("processed", None, "ok", ["Processed"]),
        ("processed", {}, "ok", ["Processed", "pinned temperature, 1."]),
        ("processed", {"temperature": 0.7}, "ok", ["Processed", "pinned temperature, 0.7."]),
        ("processed", {"temperature": 0.7, "top_k": 5}, "warn", ["Processed", "pins top_k 5"]),
        ("processed", {"temperature": 0}, "warn", ["Processed", "pins temperature 0"]),
        ("logits", {}, "warn", ["logits", "--logprobs-mode"]),
    ],
)
def test_the_kind_of_logprobs_against_the_pin(mode, pin, level, phrases, noise):
    server = Simulated(mode, {"temperature": 0.1, "top_k": 1}, noise=noise)
    says(check(sampling.logprobs, server, pin), level, *phrases)


@pytest.mark.parametrize(
    ("server", "pin", "level", "phrases"),
    [
        ({}, None, "ok", ["Neutral", "0 of 8"]),
        ({"noise": 0.05}, None, "ok", ["Neutral", "1 of 8"]),
        ({"defaults": {"temperature": 0.7}}, None, "warn", ["Not neutral", "cannot be read"]),
        ({"defaults": {"top_k": 20}, "noise": 0.005}, None, "warn", ["Not neutral", "--sampling"]),
        ({"defaults": {"top_k": 20}}, {}, "ok", ["Not neutral", "pin keeps"]),
        ({"noise": 0.1}, None, "warn", ["Not known", "may be noise"]),
        ({"seeded": False}, None, "warn", ["Not known", "8 in a plain repeat"]),
    ],
)
def test_the_defaults_against_the_pin(server, pin, level, phrases):
    says(check(sampling.defaults, Simulated(**server), pin), level, *phrases)


def test_a_model_that_is_sure_of_every_token_proves_nothing():
    server = Simulated("raw", {"temperature": 0.7}, spread=1e4)
    says(check(sampling.logprobs, server), "warn", "not known")
    says(check(sampling.defaults, server), "warn", "Not known", "hardly vary")


def test_the_models_file_names_the_defaults_but_the_measurement_decides(tmp_path):
    file = tmp_path / "generation_config.json"
    file.write_text(json.dumps(DEFAULTS | {"min_p": "canary", "eos_token_id": 2}))
    assert stated_defaults(str(tmp_path)) == DEFAULTS
    says(check(sampling.defaults, Simulated(root=str(tmp_path))), "ok", "Neutral")
    unseeded = Simulated(root=str(tmp_path), seeded=False)
    says(check(sampling.defaults, unseeded), "warn", "Not known", "has temperature 0.7")
    file.write_text('{"temperature": 1.0}')
    overridden = Simulated(root=str(tmp_path), defaults={"top_k": 2})
    says(check(sampling.defaults, overridden), "warn", "Not neutral", "flags can override")
    for broken in (b"[]", b"{", b'{"\xff": 1}', b'{"a":' + b"[" * 100_000):
        file.write_bytes(broken)
        assert stated_defaults(str(tmp_path)) is None
    for name in ("", "a\0b", "a" * 5000, str(file)):
        assert stated_defaults(name) is None


def test_the_models_file_is_found_in_the_hubs_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    model = tmp_path / "models--owner--name"
    for path, text in [("refs/main", "0"), ("snapshots/0/generation_config.json", '{"top_k": 20}')]:
        (model / path).parent.mkdir(parents=True)
        (model / path).write_text(text)
    assert stated_defaults("owner/name") == {"top_k": 20}


@pytest.mark.parametrize(
    ("reason", "phrase"),
    [(None, "store's disk"), ("timeout", "serve --timeout"), ("prompt_too_long", "prompt cap")],
)
def test_a_lost_record_a_timeout_and_a_tiny_budget(doctor, respx_mock, reason, phrase):
    status = msgspec.structs.replace(
        SOUND, upstreams=[UpstreamStatus("url", True)], models=[ModelStatus("m", 512, None)]
    )
    status = msgspec.structs.replace(status, token_in=False)  # whose check would open a rollout
    calls = [{"id": "1", "is_drop": True, "drop_reason": reason}] if reason else []
    respx_mock.get(path="/rollfit/status").respond(json=msgspec.to_builtins(status), headers=OURS)
    respx_mock.get(path="/rollfit/calls").respond(json={"calls": calls}, headers=OURS)
    respx_mock.post(path="/v1/chat/completions").respond(503)
    respx_mock.get(path="/v1/models").respond(503)
    status, findings = doctor("http://127.0.0.1:8100")
    assert (status, findings["counts"][0]) == (1, "FAIL")
    assert phrase in findings["counts"][1]


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--url", "ftp://127.0.0.1"], "--url must be"),
        (["--url", "http://127.0.0.1:99999"], "--url must be"),
        (["--admin-key", "canary\u00e9"], "printable ASCII"),
        (["--max-prompt-tokens", "0"], "whole number"),
    ],
)
def test_bad_flags_get_one_line(command, flags, phrase):
    status, text = command("doctor", *flags)
    assert status
    assert phrase in f"{status} {text}"
    assert "canary" not in f"{status} {text}"


@slow
@pytest.mark.parametrize(
    ("flags", "config", "level", "phrase"),
    [
        ([], {"version": "0.32.0"}, "ok", "On for opened rollouts"),
        (["--token-in"], {"version": "0.32.0"}, "ok", "On for all rollouts"),
        (["--no-token-in"], {"version": "0.32.0"}, "ok", "Off"),
        ([], {"version": "0.24.0"}, "warn", "only with --middleware rollfit.middleware."),
        ([], {"version": "0.36.0", "ignores_ids": True}, "warn", "--enable-prompt-token-ids"),
    ],
)
def test_it_says_whether_token_in_is_allowed(
    doctor, upstream, tmp_path, flags, config, level, phrase
):
    fetch(upstream.url + "/fake/config", config)
    with rollfit(upstream.url, tmp_path / "store.db", *CAPS, *flags) as gateway:
        status, findings = doctor(gateway)
    assert status == 0
    says(findings["token-in"], level, phrase)
