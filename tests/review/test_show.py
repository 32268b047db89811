import json
import shutil

import pytest
from huggingface_hub import hf_hub_download
from msgspec.structs import replace

from rollfit.core.record import Choice, Cut, Opening
from rollfit.store import lifecycle
from tests.review.stored import ESCAPED, HOSTILE, add_calls, garble, said, tokenizer, write, writing
from tests.support.servers import MODEL, ROOT, fake_vllm, fetch, rollfit
from tests.training.records import failure, healthy, placeholder, rollout


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store.db"


@pytest.fixture
def show(command, store):
    def show(*arguments):
        status, text = command("show", "--store", store, *arguments)
        assert status == 0
        return text

    return show


def marked(text, mark):
    return "\n".join(line[4:] for line in text.split("\n") if line.startswith(f"  {mark} "))


@pytest.mark.slow
def test_a_rollout_through_a_gateway_shows_what_was_added_and_cut(show, store, tmp_path):
    pages = [" ".join(f"{word}{number}" for number in range(40)) for word in ("red", "blue", "tan")]
    folder = tmp_path / "own tokenizer"
    folder.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(MODEL, name), folder)
    with fake_vllm() as upstream:
        flags = ["--max-prompt-tokens", 320, "--tokenizer", folder]
        with rollfit(upstream.url, store, *flags) as gateway:
            messages = [{"role": "user", "content": "Read the pages."}]
            for number, page in enumerate([*pages, ""]):
                body = {"model": MODEL, "messages": messages, "fake": {"text": f"Next {number}."}}
                reply = fetch(f"{gateway.url}/rollouts/r/v1/chat/completions", body)
                messages += [reply["choices"][0]["message"], {"role": "user", "content": page}]
            finish = {"reward": 0.1 + 0.2, "scores": {"tests": 2 / 3}}
            finish["turn_rewards"] = [None, 0.5, None, None]
            fetch(f"{gateway.url}/rollfit/rollouts/r/finish", finish)
            last = fetch(f"{gateway.url}/rollfit/calls")["calls"][-1]
            heading, _, second, _, fourth = show("r").split("\nTurn ")

    assert "0.30000000000000004" in heading
    assert "tests 0.6666666666666666" in heading
    assert second.startswith("2  passed  main  turn reward 0.5")
    assert pages[0] in marked(second, "+")
    assert "Read the pages" not in second
    assert marked(second, ">") == "Next 1.<|im_end|>"
    assert fourth.startswith("4  truncated  main")
    assert f"{last['prompt_tokens']} tokens of {last['prompt_tokens_original']} asked" in fourth
    assert "cut: message" in fourth
    assert "blue20 blue21" in marked(fourth, "-")
    seen = tokenizer().decode(last["prompt_token_ids"], skip_special_tokens=False)
    assert marked(show("r", "--turn", 4), "+") == seen.removesuffix("\n")
    # The gateway's own --tokenizer is the one that the store names.
    shutil.rmtree(folder)
    assert f"{folder} is not a folder" in show("r")


def test_each_turn_with_no_loss_says_why(show, store):
    calls = [
        said("Task", " one", task_cut=True, outcome="truncated", cut=Cut(shortened=[0])),
        said("Grade", " two", mode="judge"),
        failure("timeout", status=504, message="It took too long."),
        placeholder(),
        said("Other task", " three"),
    ]
    write(store, rollout(1.0, *calls, rollout_id="r"))
    heading, *turns = show("r").split("\nTurn ")
    expected = [
        ["task cut: message 0 shortened", "no loss: task_cut"],
        ["judge", "no loss: judge"],
        ["dropped: timeout", "status 504", "It took too long.", "no loss"],
        ["dropped: prompt_too_long", "no loss: placeholder"],
        ["; loss, in row 2"],
    ]
    for turn, phrases in zip(turns, expected, strict=True):
        assert all(phrase in turn for phrase in phrases), turn
    assert "3 sampled: 1 trained, 1 task_cut, 1 judge" in heading
    assert "default options" in heading


def test_the_list_is_of_the_latest_step_with_the_lowest_reward_first(show, store):
    rewards = {"high": 2.0, "none": None, "low": -1.0, "paid": 0.0}
    rollouts = [healthy(reward, rollout_id=name, step=7) for name, reward in rewards.items()]
    rollouts[-1] = replace(rollouts[-1], turn_rewards=[3])
    others = [healthy(rollout_id="v", step=7, mode="val"), healthy(rollout_id="x", step=7, run="b")]
    write(store, healthy(rollout_id="early", step=6), *others, *rollouts)

    def listed(*flags):
        rows = [line.split() for line in show(*flags).split("\n")]
        return [row[row.index("task") - 1] for row in rows if "task" in row]

    assert listed() == listed("--step", 7, "--run", "") == ["none", "low", "high", "paid"]
    assert listed("--limit", 2) == ["none", "low"]
    assert "2 more are not shown" in show("--limit", 2)
    assert (listed("--step", 6), listed("--run", "b")) == (["early"], ["x"])
    assert listed("--mode", "val") == ["v"]


def test_attempts_and_what_is_in_no_batch_can_all_be_read(show, store):
    write(store, rollout(1.0, said("Before", " old"), rollout_id="r", step=5))
    with writing(store) as tables:
        lifecycle.discard(tables, None, 5)
        lifecycle.open_rollout(tables, Opening(rollout_id="open", step=9), has_running_call=False)
        add_calls(tables, [said("Going", " on")], "open")
        add_calls(tables, [said("Alone", " here", id="lone")])
    tries = [rollout(0.0, said("After", f" try{n}"), rollout_id="r", attempt_id=n) for n in "12"]
    write(store, *tries, rollout(1.0, said("Check", " it", mode="val"), rollout_id="v"))

    assert marked(show("r"), ">") == " try1\n try2"
    assert "--discarded shows 1 earlier episode" in show("r")
    assert marked(show("r", "--attempt", 2), ">") == " try2"
    assert marked(show("r", "--discarded"), ">") == " old"
    assert "1 discarded train rollout in step 5" in show("--step", 5, "--discarded")
    cases = {"discarded": ["r", "--discarded"], "unfinished": ["open"], "no_rollout": ["lone"]}
    for reason, arguments in (cases | {"validation": ["v"]}).items():
        assert f"no loss: {reason} (" in show(*arguments)


def test_no_text_can_steer_the_terminal_or_pose_as_a_turn(show, store):
    text = f"{HOSTILE}\nTurn 9  passed"
    request = {"messages": [{"role": "tool", "content": text}]}
    fields = {"weight_version": HOSTILE, "cut": Cut(shortened=[0]), "request": request}
    calls = [said(text, text, **fields), failure("bad_request", message=text, model=text)]
    named = {"rollout_id": text, "attempt_id": text, "group_id": text, "run": text}
    write(store, rollout(1.0, *calls, **named, scores={text: 1}, metadata={text: text}))
    for output in show(), show(text), show(text, "--tokenizer", MODEL, "--turn", 1):
        assert output.replace("\n", "").isprintable()
        assert "\nTurn 9" not in output
        assert ESCAPED in output
    for mark in "+>?":
        assert ESCAPED in marked(show(text), mark)


def test_without_a_tokenizer_it_shows_the_replies_and_says_what_is_missing(show, store, command):
    call = said("The prompt", "The reply", model="alias", base_model="/models/elsewhere")
    tools = [{"function": {"name": "search", "arguments": "{}"}}]
    call = replace(call, choices=[replace(call.choices[0], reasoning="Hm.", tool_calls=tools)])
    write(store, rollout(1.0, call, rollout_id="r"))
    text = show("r")
    assert "No tokenizer: the tokenizer /models/elsewhere is not a folder" in text
    assert (marked(text, "+"), marked(text, ">")) == ("", f"Hm.\nThe reply\n{json.dumps(tools[0])}")
    assert marked(show("r", "--tokenizer", MODEL), "+") == "The prompt"
    assert "Give --tokenizer" in command("show", "r", "--store", store, "--tokenizer", "/none")[0]


def test_another_models_tokenizer_is_noticed(show, store):
    call = said("Hi", "Hello there")
    other = replace(call, choices=[replace(call.choices[0], token_ids=[500, 600])])
    write(store, rollout(1.0, call, rollout_id="right"), rollout(1.0, other, rollout_id="wrong"))
    assert "does not give the text" in show("wrong")
    assert "does not give the text" not in show("right")


def test_a_long_text_loses_its_middle_but_never_a_marker(show, store):
    prompt = "start " * 900 + "\n[... omitted ...]\n" + "end " * 900
    write(store, rollout(1.0, said(prompt, "Ok", cut=Cut(shortened=[0])), rollout_id="r"))
    assert len(show("r")) < len(prompt) / 2
    assert "\n[... omitted ...]\n" in marked(show("r"), "+")
    assert marked(show("r", "--full"), "+") == prompt


def test_a_store_of_format_1_is_read_and_left_as_it_was(show, store):
    released = ROOT / "tests/data/store-format-1.db"
    shutil.copyfile(released, store)
    assert "prompt_too_long" in show()
    text = show("a")
    assert "Find the bug." in marked(text, "+")
    assert "cut: messages 2 to 11 removed; messages 13, 15 replaced by the marker" in text
    assert "reply 1: 4 tokens" in text
    assert store.read_bytes() == released.read_bytes()


def test_damage_costs_only_the_damaged_call_and_is_said(show, store, command):
    calls = [said("First", " kept"), said("Second", " lost", id="hit"), said("Third", " too")]
    write(store, rollout(1.0, *calls, rollout_id="r"), healthy(rollout_id="whole"))
    garble(store, "hit")
    text = show("r")
    assert marked(text, ">") == " kept\n too"
    assert "no loss: damaged" in text
    assert "whole" in show().split("rollfit show")[0]
    for output in text, show(), command("report", "--store", store)[1]:
        assert f"The store {store} is damaged" in output


def test_what_cannot_be_shown_gets_one_line_with_a_remedy(command, store):
    def refusal(*arguments, name="show"):
        status, _ = command(name, "--store", store, *arguments)
        assert "\n" not in status
        return status

    assert "there is no store" in refusal()
    assert "there is no store" in refusal(name="view")
    store.write_bytes(b"not a store" * 500)
    assert "--store" in refusal()
    assert "--store" in refusal(name="view")
    store.unlink()
    write(store)
    assert "no rollout has finished" in refusal()
    write(store, healthy(rollout_id="r", step=2))
    assert "has step 2 of no run" in refusal("--step", 3)
    assert "there is no rollout 's'" in refusal("s")
    assert "there is no rollout" in refusal("\udcff")
    assert "has 1 turn" in refusal("r", "--turn", 2)
    assert "no such episode" in refusal("r", "--attempt", "2")


def test_a_copy_of_the_store_adds_to_no_count(command, show, store, tmp_path):
    write(store, healthy(step=1))
    with writing(store) as tables:
        lifecycle.discard(tables, None, 1)
    write(store, healthy(step=1), healthy(step=1, mode="val"))
    copy = shutil.copyfile(store, tmp_path / "copy.db")
    alone = command("report", "--store", store)
    assert command("report", "--store", store, "--store", copy) == alone
    text = show("--store", copy)
    assert text.startswith("1 train rollout in step 1")
    assert text.endswith("--mode val lists 1 more.\n--discarded lists 1 more.\n")


def test_a_rollout_shows_the_reward_that_it_is_listed_by(show, store):
    write(store, healthy(0.5, rollout_id="r", turn_rewards=[0.25]))
    assert "\n0.75 " in show()
    assert "as trained   0.75\n" in show("r")


def test_the_cut_message_is_found_after_system_messages_were_folded(show, store):
    roles = ["user", "system", "assistant", "user"]
    request = {
        "messages": [{"role": role, "content": f"text {at}"} for at, role in enumerate(roles)]
    }
    plain = said("a", " b", request=request, cut=Cut(shortened=[3]))
    folded = said("a", " b", request=request, cut=Cut(shortened=[2]), notes=["system_folded"])
    write(store, rollout(1.0, plain, rollout_id="plain"), rollout(1.0, folded, rollout_id="folded"))
    assert marked(show("plain"), "?") == "user: text 3"
    assert marked(show("folded"), "?") == "user: text 3"


def test_a_reply_without_ids_is_not_called_empty(show, store):
    call = replace(said("Say it", ""), choices=[Choice(text="Some words", finish_reason="stop")])
    write(store, rollout(1.0, call, rollout_id="r"))
    text = show("r")
    assert "reply: no ids, stop" in text
    assert marked(text, ">") == "Some words"


def test_run_and_step_leave_out_the_unfinished_rollouts_of_others(show, store, command, tmp_path):
    write(store, rollout(1.0, said("Done", " here"), rollout_id="r", run="x", step=3))
    with writing(other := tmp_path / "other.db") as tables:
        opening = Opening(rollout_id="r", run="y", step=3)
        lifecycle.open_rollout(tables, opening, has_running_call=False)
        add_calls(tables, [said("Going", " on")], "r")
    with writing(third := tmp_path / "third.db") as tables:
        add_calls(tables, [said("Never", " opened")], "r")
    stores = ["--store", other, "--store", third]
    assert marked(show("r", *stores), ">") == " here\n on\n opened"
    assert marked(show("r", *stores, "--run", "x", "--step", 3), ">") == " here"
    assert marked(show("r", *stores, "--run", "y"), ">") == " on"
    assert marked(show("r", *stores, "--step", 3), ">") == " here\n on"
    assert marked(show("r", *stores, "--run", ""), ">") == " opened"


def test_the_start_of_an_id_is_enough(show, store, command):
    names = ["abc", "abc123", "abd456", "a%"]
    write(store, *(rollout(1.0, said("Hi", f" {name}"), rollout_id=name) for name in names))
    for typed, found in {"abc": "abc", "abc1": "abc123", " abd ": "abd456", "a%": "a%"}.items():
        assert marked(show(typed), ">") == f" {found}"
    assert "such as 'abc', 'abc123', 'abd456'." in command("show", "ab", "--store", store)[0]
    assert "there is no rollout" in command("show", "a_", "--store", store)[0]


def test_the_spaces_and_joiners_of_any_script_are_plain_text(show, store):
    text = "Voilà\u00a0! 12\u202f000 日本\u3000語 می\u200cروم 👩\u200d💻 \U0001fa77"
    write(store, rollout(1.0, said(text, text), rollout_id="r", group_id=text))
    assert marked(show("r"), "+") == marked(show("r"), ">") == text
    assert text in show()
