"""Each call gets one parent, and the store, the metrics and the trainer all go by it."""

import random
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from msgspec.structs import replace

from rollfit.core.record import Call, Choice
from rollfit.core.wire import dumps
from rollfit.gateway.episode import Episode
from rollfit.store.delta import Texts
from rollfit.store.reader import Reader
from rollfit.training import BatchOptions, build_batch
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
