"""The structure of a conversation: its opening and its exchanges."""

from itertools import pairwise, repeat
from typing import NamedTuple, TypeGuard

from rollfit.core.images import images_of
from rollfit.core.record import Task
from rollfit.core.wire import Json
from rollfit.fitting import texts

INSTRUCTION_ROLES = ("system", "developer")
RESULT_ROLES = ("tool", "function")


class Outline(NamedTuple):
    """Messages, divided into ranges of positions.

    Each exchange begins with an assistant message, so removing whole ones keeps roles alternating.
    """

    messages: list[Json]
    opening: range  # all that precedes the first exchange: the instructions and the task
    exchanges: list[range]
    demonstrations: list[range]  # within the opening, each a question and all that answers it
    has_results: bool  # if so, user messages are a person's words, and not observations

    @classmethod
    def of(cls, messages: list[Json], task: Task | None) -> "Outline":
        users = [at for at, message in enumerate(messages) if message.get("role") == "user"]
        task_users = users[: task.user_messages if task else 1]
        # A greeting before the first user message belongs to the opening.
        first_user = min(task_users, default=-1)
        last_user = max(task_users, default=-1)

        bounds = [*_exchange_starts(messages, first_user), len(messages)]
        spans = [range(start, stop) for start, stop in pairwise(bounds)]
        in_task = [span for span in spans if span.start < last_user]
        exchanges = spans[len(in_task) :]
        opening = range(bounds[len(in_task)])

        prompts = [first_user, *_prompt_starts(messages, in_task)]
        demonstrations = [range(start, stop) for start, stop in pairwise(prompts)]
        has_results = any(message.get("role") in RESULT_ROLES for message in messages)
        return cls(messages, opening, exchanges, demonstrations, has_results)

    def later_user_messages(self) -> list[int]:
        """The positions of the user messages outside the task."""
        history = range(self.opening.stop, len(self.messages))
        return [at for at in history if self.messages[at].get("role") == "user"]

    def user_turns(self, exchange: range) -> list[int]:
        """An exchange's user messages, with the replies that keep their roles alternating.

        OpenAI's tool messages take no images, so agents send a tool's screenshot in a user message
        right behind its result. That is no person's turn.
        """
        positions: list[int] = []
        reply: list[int] = []
        for position in exchange:
            role = self.messages[position].get("role")
            if role == "assistant":
                reply = [position]
            elif role == "user" and not self._shows_a_result(position):
                positions += [*reply, position]
                reply = []
        return positions

    def _shows_a_result(self, position: int) -> bool:
        follows_result = self.messages[position - 1].get("role") in RESULT_ROLES
        return follows_result and bool(images_of(self.messages[position]))


def is_message_list(value: object) -> TypeGuard[list[Json]]:
    if not isinstance(value, list) or not value:
        return False
    return all(map(isinstance, value, repeat(dict)))


def _exchange_starts(messages: list[Json], first_user: int) -> list[int]:
    starts: list[int] = []
    called_at: dict[str, int] = {}
    for position, message in enumerate(messages):
        role = message.get("role")
        if role == "assistant":
            if position > first_user:
                starts.append(position)
            for call, _ in texts.functions(message):
                called_at[str(call.get("id"))] = position
        elif role == "tool":
            # A result that arrives late joins everything since its call into one exchange.
            origin = called_at.get(str(message.get("tool_call_id")), position)
            while starts and starts[-1] > origin:
                starts.pop()
    return starts


def _prompt_starts(messages: list[Json], spans: list[range]) -> list[int]:
    """Where each span's closing user messages begin. No tool call is still open there."""
    starts = []
    for span in spans:
        start = None
        for position in reversed(span):
            role = messages[position].get("role")
            if role == "user":
                start = position
            elif role not in INSTRUCTION_ROLES:
                break
        if start is not None:
            starts.append(start)
    return starts
