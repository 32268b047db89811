"""Values as real programs write them, and what an operator is told at the start."""

import threading

import numpy as np
import pytest

from rollfit.cli import main
from rollfit.core.errors import ConfigError
from rollfit.engines.vllm import rendering
from rollfit.training import Client


def test_numbers_and_names_are_taken_as_they_are_meant(serve):
    agent = serve()
    versions = {"7": 7, "8\n": 8, "9.0": 9, 10.0: 10, "v11": "v11", "1.5": "1.5"}
    for sent, meant in versions.items():
        answer = agent.post("/rollfit/resume", json={"weight_version": sent}).json()
        assert (answer["weight_version"], type(answer["weight_version"])) == (meant, type(meant))

    run = "exp\u00a07\u200c"
    agent.open("a", run=run, step=3.0, group_id=5.0).raise_for_status()
    agent.finish("a", step=3.0, reward=1.0, scores={run: 2.0}).raise_for_status()
    with Client(agent.url, run=run) as client:
        client.resume("12")
        agent.chat(rollout=client.open("b", step=np.float32(3)))
        client.finish("b", 0, step=3.0)
        first, second = client.rollouts(3.0)
        assert (first.step, first.group_id, first.reward, first.scores) == (3, "5", 1, {run: 2})
        assert second.calls[0].weight_version == 12
    assert agent.post("/rollfit/discard", json={"run": run, "from_step": 3.0}).json()["finished"]

    for wrong in ({"step": 3.5}, {"step": True}, {"run": "a\nb"}, {"run": "a\u2028b"}):
        assert agent.open("c", **wrong).status_code == 400
    with pytest.raises(ConfigError):
        Client(agent.url, run="a\x1b")


@pytest.mark.parametrize("flags", [{}, {"max_model_len": 200}])
def test_a_cap_above_the_window_is_said_at_the_start(serve, fake, caplog, flags):
    fake.configure(max_model_len=300)
    window = flags.get("max_model_len", 300)
    serve(max_prompt_tokens=400, max_response_tokens=500, max_observation_tokens=window, **flags)
    assert f"--max-prompt-tokens 400 is above the window of {window}" in caplog.text
    assert f"--max-response-tokens 500 is above the window of {window}" in caplog.text
    assert "--max-observation-tokens" not in caplog.text


def test_doctor_waits_for_a_tokenizer_that_is_loading_and_says_so(serve, fake, monkeypatch, capsys):
    fake.configure(version="0.32.0")
    may_load = threading.Event()
    load = rendering.load_counter

    def load_slowly(*arguments, **options):
        may_load.wait(300)
        return load(*arguments, **options)

    monkeypatch.setattr(rendering, "load_counter", load_slowly)
    monkeypatch.setattr("rollfit.models.model._LOAD_PATIENCE", 0)
    agent = serve(token_in=True)

    def doctor(timeout):
        with pytest.raises(SystemExit):
            main(["doctor", "--url", agent.url, "--timeout", timeout])
        return capsys.readouterr().out

    said = doctor("2")
    assert "warn  tokenizer      Still loading" in said
    assert "/tokenize" not in said
    assert "Not allowed" not in said

    timer = threading.Timer(0.5, may_load.set)
    timer.start()
    said = doctor("120")
    timer.join()
    assert "ok    counts" in said
    assert "ok    token-in       On for all rollouts" in said
