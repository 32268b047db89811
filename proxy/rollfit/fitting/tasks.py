"""Find a request's task: its conversation's first call, through that call's last user message.

A request alone cannot tell a demonstration and a task from a task and an observation, since both
are a user message, a reply and a user message. So the first call is remembered, as a count and a
digest of its user messages, and later calls are recognised by beginning with the same ones.
"""

from collections.abc import Iterator, Sequence
from hashlib import blake2b
from itertools import islice
from typing import NamedTuple

from rollfit.core.messages import derived_once
from rollfit.core.record import Task
from rollfit.core.wire import Json
from rollfit.fitting import texts
from rollfit.fitting.exchanges import RESULT_ROLES, is_message_list

# A digest is a hash of the task, followed by the number of replies in the call that it came from.
_HASH_BYTES = 6
_REPLY_BITS = 15
_MOST_REPLIES = (1 << _REPLY_BITS) - 1

# Clients join text parts with a line break, a space or nothing.
_WHITESPACE = b" \t\r\n"

# With fewer, conversations with no, one and two demonstrations would pass for one that grows.
_CALLS_THAT_SHOW_GROWTH = 3

# More replies than this, with tool results among them, are a history and not demonstrations. A
# mistake costs little there, since user messages go last. Without tool results it would lose the
# task, so any number of replies may be demonstrations.
_MOST_DEMONSTRATED_REPLIES = 12


class _Prompt(NamedTuple):
    """A user message."""

    message: Json
    replies_before: int


def find_task(messages: object, known: Sequence[Task], parent: Task | None = None) -> Task | None:
    """The known task that these messages continue, or else a new one.

    `known` has the tasks of the attempt's earlier calls, and `parent` that of the call which
    sampled their last reply, if one did. None: the messages have no task.
    """
    if not is_message_list(messages):
        return None
    return continued_task(messages, known) or _new(messages, known, parent)


def continued_task(messages: object, known: Sequence[Task]) -> Task | None:
    """The longest that matches, since a side call may have sent only a demonstration's question."""
    if not is_message_list(messages):
        return None
    by_hash = {(task.user_messages, task.digest >> _REPLY_BITS): task for task in known}
    longest = max((task.user_messages for task in known), default=0)
    found = None
    for count, hashed in enumerate(islice(_hashes(messages), longest), 1):
        found = by_hash.get((count, hashed), found)
    return found


def _new(messages: list[Json], known: Sequence[Task], parent: Task | None) -> Task | None:
    prompts = list(_prompts(messages))
    if not prompts:
        return None
    replies = sum(message.get("role") == "assistant" for message in messages)

    count = len(prompts)
    if parent:  # its agent has edited the task, which is still where it was
        count = min(count, parent.user_messages)
    elif earlier := _earlier_calls(messages, replies, known):
        count = _inherited_count(prompts, earlier)
    elif replies > _MOST_DEMONSTRATED_REPLIES or messages[-1].get("role") in RESULT_ROLES:
        # This conversation began elsewhere, so its first call is unknown.
        count = _count_before_tools(messages)
    count = max(1, count)

    *_, hashed = islice(_hashes(messages), count)
    return Task(count, hashed << _REPLY_BITS | min(replies, _MOST_REPLIES))


def _earlier_calls(messages: list[Json], replies: int, known: Sequence[Task]) -> list[Task]:
    """The tasks of calls that had one reply fewer than this, two fewer, and so on.

    Some agents change a user message on every turn, say to count the steps. No call of theirs
    matches an earlier one, so that each would have its whole history for a task.
    """
    by_replies = {_replies(task): task for task in known}
    earlier: list[Task] = []
    while task := by_replies.get(replies - len(earlier) - 1):
        earlier.append(task)
    if len(earlier) >= _CALLS_THAT_SHOW_GROWTH or _last_reply_has_a_result(messages):
        return earlier
    return []


def _last_reply_has_a_result(messages: list[Json]) -> bool:
    """As in a tool loop. A demonstration more often ends in its answer."""
    for message in reversed(messages):
        if message.get("role") == "assistant":
            break
        if message.get("role") in RESULT_ROLES:
            return True
    return False


def _inherited_count(prompts: list[_Prompt], earlier: list[Task]) -> int:
    """The user messages that lie where those of the earliest call's task did."""
    first = earlier[-1]
    in_place = sum(prompt.replies_before <= _replies(first) for prompt in prompts)
    return min(in_place, first.user_messages)


def _count_before_tools(messages: list[Json]) -> int:
    """The user messages before the first tool result, which is all of them if there is none."""
    count = 0
    for message in messages:
        if message.get("role") in RESULT_ROLES:
            break
        if message.get("role") == "user":
            count += 1
    return count


def _replies(task: Task) -> int:
    return task.digest & _MOST_REPLIES


def _prompts(messages: list[Json]) -> Iterator[_Prompt]:
    replies = 0
    for message in messages:
        role = message.get("role")
        if role == "assistant":
            replies += 1
        elif role == "user":
            yield _Prompt(message, replies)


def _hashes(messages: list[Json]) -> Iterator[int]:
    """The hash of the first user message, of the first two, and so on.

    Only text counts, since agents move cache marks and drop old images. So does the number of
    replies since the first, or a note that ends every request would stretch the task to the end.
    """
    prompts = _prompts(messages)
    first = next(prompts, None)
    if first is None:
        return
    running = _after_first(first.message).copy()
    yield int.from_bytes(running.digest(), "big")
    for message, replies_before in prompts:
        running.update(b" %d " % (replies_before - first.replies_before))
        _add_text(running, message)
        yield int.from_bytes(running.digest(), "big")


@derived_once
def _after_first(prompt: Json) -> blake2b:
    running = blake2b(b" 0 ", digest_size=_HASH_BYTES)
    _add_text(running, prompt)
    return running


def _add_text(running: blake2b, message: Json) -> None:
    content = message.get("content")
    for text in [content] if isinstance(content, str) else texts.texts({"content": content}):
        encoded = text.encode(errors="surrogatepass")
        running.update(encoded.translate(None, _WHITESPACE))
