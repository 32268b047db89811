"""Each call gets one parent, and the store, the metrics and the trainer all go by it."""

import random
import sqlite3
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
from msgspec.structs import replace

from rollfit.core.record import Call, Choice
from rollfit.core.wire import dumps
from rollfit.gateway.episode import Episode
from rollfit.store.delta import Texts
from rollfit.store.reader import Reader
from rollfit.store.rows import Codec
from rollfit.training import BatchOptions, build_batch
from rollfit.training.samples.packing import pack
from rollfit.training.samples.trajectory import read_trajectory
from tests.support.servers import MODEL
from tests.support.words import assistant, user

OPTIONS = BatchOptions(max_prompt_tokens=4000, max_response_tokens=4000)


class Conversation:
    def __init__(self, agent, name, rollout="r"):
        self.agent, self.rollout, self.chance = agent, rollout, random.Random(name)
        self.messages = [{"role": "system", "content": f"You are {name}."}]

    def turn(self, words=100):
        text = " ".join(str(self.chance.randrange(10_000)) for _ in range(words))
        self.messages.append(user(text))
        response = self.agent.chat(self.messages, rollout=self.rollout, max_tokens=4)
        reply = response.raise_for_status().json()["choices"][0]["message"]
        self.messages.append(assistant(reply["content"]))


class GrowingText(Conversation):
    """An agent that sends its whole history as one text, so that only ids can link its calls."""

    def __init__(self, agent, name, form):
        super().__init__(agent, name)
        self.text, self.form = f"{name} is my name.", form

    def turn(self, words=20):
        self.text += "".join(f" {self.chance.randrange(10_000)}" for _ in range(words))
        if self.form == "chat":
            self.agent.chat([user(self.text)], rollout="r", max_tokens=2).raise_for_status()
        else:
            body = {"model": MODEL, "prompt": self.text, "max_tokens": 2}
            self.agent.post("/rollouts/r/v1/completions", json=body).raise_for_status()
        self.text += " word word"


def in_turn(agent, rollout, turns):
    conversations = [Conversation(agent, name, rollout) for name in "abcde"]
    for _ in range(turns):
        for each in conversations:
            each.turn()


def with_side_calls(agent, rollout, turns, side_calls=4):
    main = Conversation(agent, "main", rollout)
    for turn in range(turns):
        main.turn()
        for number in range(side_calls):
            Conversation(agent, f"side {turn} {number}", rollout).turn(words=3)


def with_more_side_calls_than_tips(agent, rollout, turns):
    with_side_calls(agent, rollout, turns, side_calls=17)


def stored_bytes(agent, rollout):
    query = "SELECT sum(length(ids)) FROM calls WHERE rollout_id = ?"
    with closing(sqlite3.connect(agent.gateway.settings.store)) as db:
        return db.execute(query, (rollout,)).fetchone()[0]


def parents(agent):
    return [call["link"]["parent"] for call in agent.calls(rollout_id="r")]


@pytest.mark.parametrize("play", [in_turn, with_side_calls, with_more_side_calls_than_tips])
def test_the_store_grows_with_the_text_however_calls_are_interleaved(serve, fake, play):
    fake.configure(max_model_len=32_768)
    agent = serve()
    play(agent, "short", 3)
    play(agent, "long", 12)
    assert stored_bytes(agent, "long") < 4.5 * stored_bytes(agent, "short")


@pytest.mark.parametrize("forgets", ["nothing", "for want of room", "by a restart"])
def test_parents_are_the_same_whatever_the_gateway_has_forgotten(serve, monkeypatch, forgets):
    if forgets == "for want of room":
        monkeypatch.setattr("rollfit.gateway.episodes._MOST_EPISODE_BYTES", 1)
        monkeypatch.setattr("rollfit.gateway.episodes._MOST_CACHED_BYTES", 1)
    agent = serve()
    one, other = Conversation(agent, "a"), Conversation(agent, "b")
    for turn in range(3):
        if forgets == "by a restart" and turn == 2:
            agent = one.agent = other.agent = serve.restart(agent)
        one.turn(20)
        other.turn(20)
    assert parents(agent) == [None, None, 0, 1, 2, 3]
    assert [call["link"]["thread"] for call in agent.calls()] == [0, 1] * 3


@pytest.mark.parametrize("form", ["chat", "completion"])
@pytest.mark.parametrize("forgets", ["for other calls", "by a restart"])
def test_the_trainer_links_by_ids_what_the_gateway_had_forgotten(serve, form, forgets):
    agent = serve()
    main, side_calls = GrowingText(agent, "Main", form), 17 if forgets == "for other calls" else 1
    main.turn()
    for number in range(side_calls):
        GrowingText(agent, f"Side {number}", form).turn(1)
    if forgets == "by a restart":
        agent = main.agent = serve.restart(agent)
    main.turn()
    agent.finish("r", reward=1, group_id="g").raise_for_status()
    with Reader(agent.gateway.settings.store) as reader:
        ((_, rollout),) = reader.rollouts()
    link = read_trajectory(pack(rollout)).links[side_calls + 1]
    assert (link.parent, link.thread) == (0, 0)


def test_no_prompt_is_stored_as_an_addition_to_one_that_was_not_stored(serve):
    agent = serve(store_text=True)
    talk = Conversation(agent, "a")
    talk.turn(50)
    encode, faults = Codec.encode, [ValueError()]

    def fail_once(*arguments):
        if faults:
            raise faults.pop()
        return encode(*arguments)

    talk.messages.append(user(" ".join(map(str, range(60)))))
    with mock.patch.object(Codec, "encode", fail_once):
        assert agent.chat(talk.messages, rollout="r").status_code == 500
    reply = agent.chat(talk.messages, rollout="r").json()
    _, failed, again = agent.calls()
    assert (failed["drop_reason"], failed["prompt_token_ids"]) == ("gateway_fault", None)
    assert again["prompt_token_ids"] == reply["prompt_token_ids"]
    assert again["request"]["messages"] == talk.messages


def test_an_episode_stops_growing_and_its_later_calls_are_still_whole(serve, monkeypatch):
    monkeypatch.setattr("rollfit.gateway.episode._MOST_BYTES", 10_000)
    agent = serve()
    main = Conversation(agent, "main")
    for _ in range(5):
        main.turn(10)
    calls = agent.calls()
    assert [call["link"] is None for call in calls] == [False, False, False, True, True]
    assert all(len(call["prompt_token_ids"]) == call["prompt_tokens"] for call in calls)
    agent.finish("r", reward=1).raise_for_status()
    assert agent.gateway.episodes._cache.currsize == 0


def test_records_without_links_train_as_those_with_them(serve):
    agent = serve()
    for reward, name in enumerate("ab"):
        main = Conversation(agent, "main", name)
        for turn in range(3):
            main.turn(20)
            Conversation(agent, f"side {turn}", name).turn(3)
        agent.finish(name, reward=reward, group_id="g").raise_for_status()
    with Reader(agent.gateway.settings.store) as reader:
        linked = [rollout for _, rollout in reader.rollouts()]
    bare = [replace(r, calls=[replace(call, link=None) for call in r.calls]) for r in linked]
    batch = build_batch(linked, OPTIONS)
    assert len(batch) >= 2
    np.testing.assert_equal(build_batch(bare, OPTIONS).arrays, batch.arrays)


def test_a_parent_is_continued_exactly_when_the_ids_say_so():
    """The ids are chosen so that one's digits begin another's."""
    chance, kinds = random.Random(0), []

    def ids(least):
        return chance.choices([1, 11, 2], k=chance.randint(least, 2))

    for _ in range(500):
        first, replies = [5, *ids(1)], [ids(1), ids(1)]
        whole = first + chance.choice(replies)
        second = whole[: len(whole) - chance.randint(0, 1)] + ids(0)
        episode, earlier = Episode(), Texts(dumps(first))
        choices = [Choice(token_ids=reply) for reply in replies]
        episode.add(Call(id="a", choices=choices), earlier, expected=None, at_hand={})
        placed = episode.add(Call(id="b"), Texts(dumps(second)), expected=0, at_hand={0: earlier})
        kinds.append(placed.prefix)
        if second == first:
            assert (placed.link.repeats, placed.prefix) == (0, None)
            continue
        ends = [first + reply for reply in replies]
        is_kept = any(second[: len(end)] == end for end in ends)
        assert placed.prefix == ("kept" if is_kept else "changed")
    assert min(kinds.count("kept"), kinds.count("changed")) > 100
