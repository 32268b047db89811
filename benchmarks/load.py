"""The load generator: agents that each send their next call as soon as the last is answered."""

import asyncio
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from benchmarks import http1
from benchmarks.apis import CHAT, Api
from benchmarks.model import REPLY_TOKENS
from benchmarks.rollouts import Rollout

_NUMBER = re.compile(rb" ?(\d+)")
_REQUEST = (
    b"POST %s HTTP/1.1\r\nhost: 127.0.0.1:%d\r\n%scontent-type: application/json\r\n"
    b"content-length: %d\r\n\r\n%s"
)


@dataclass(frozen=True)
class Target:
    """Where to call, on loopback. `{id}` in the path is the rollout's."""

    port: int
    path: str = "/v1/chat/completions"
    key: str | None = None
    api: Api = CHAT


@dataclass
class Result:
    seconds: float = 0.0
    prompt_tokens: int = 0  # of all answered calls, by upstream's count
    latencies: list[float] = field(default_factory=list)  # of the answered calls
    abandoned: list[float] = field(default_factory=list)  # ages of the calls open at the deadline
    errors: Counter[str] = field(default_factory=Counter)

    @property
    def calls(self) -> int:
        return len(self.latencies)


class _BadReplyError(Exception):
    pass


def _usage(body: bytes, name: bytes) -> int | None:
    """Found without parsing the reply: in a JSON string the name's quotes would be escaped."""
    found = _NUMBER.match(body, at + len(name)) if (at := body.rfind(name)) >= 0 else None
    return int(found[1]) if found else None


def _prompt_tokens(status: bytes, body: bytes, api: Api) -> int:
    if status != b"200":
        raise _BadReplyError(f"HTTP {status.decode()}")
    # A placeholder is shorter, and a broken stream has no usage.
    if _usage(body, api.reply_tokens) != REPLY_TOKENS:
        raise _BadReplyError("incomplete reply")
    return _usage(body, api.prompt_tokens) or 0


@dataclass(frozen=True)
class Load:
    agents: int
    turns: slice = field(default_factory=lambda: slice(None))  # the calls to make of each rollout
    stream: bool = False
    ramp: float = 0.0  # the agents start evenly over these seconds
    seconds: float = float("inf")  # no call starts later
    deadline: float = 300.0  # calls still open then are abandoned

    def run(
        self,
        target: Target,
        rollouts: Iterable[Rollout],
        abort: Callable[[], bool] = lambda: False,
    ) -> Result:
        """An agent takes the next rollout when its own ends. `abort` is asked twice a second."""
        return asyncio.run(_Run(self, target, iter(rollouts)).finish(abort))


class _Run:
    def __init__(self, load: Load, target: Target, rollouts: Iterator[Rollout]) -> None:
        self._load, self._target, self._rollouts = load, target, rollouts
        self._key = f"authorization: Bearer {target.key}\r\n".encode() if target.key else b""
        self._result, self._started = Result(), time.perf_counter()

    def _now(self) -> float:
        return time.perf_counter() - self._started

    async def finish(self, abort: Callable[[], bool]) -> Result:
        load = self._load
        starts = (load.ramp * agent / load.agents for agent in range(load.agents))
        agents = asyncio.gather(*map(self._agent, starts))
        while not agents.done() and self._now() < load.deadline and not abort():
            await asyncio.wait([agents], timeout=min(0.5, load.deadline - self._now()))
        self._result.seconds = self._now()
        if agents.cancel():
            await asyncio.gather(agents, return_exceptions=True)
        else:
            agents.result()
        return self._result

    async def _agent(self, start: float) -> None:
        await asyncio.sleep(start)
        while self._now() < self._load.seconds and (rollout := next(self._rollouts, None)):
            try:
                await self._rollout(rollout)
            except _BadReplyError as error:
                self._result.errors[str(error)] += 1
            except (OSError, EOFError, ValueError) as error:
                self._result.errors[type(error).__name__] += 1

    async def _rollout(self, rollout: Rollout) -> None:
        """Its calls, on one connection. An error ends the rollout, as it would a real one."""
        port, stream, result = self._target.port, self._load.stream, self._result
        path = self._target.path.format(id=rollout.id).encode()
        api = self._target.api
        sent, writer = self._now(), None
        try:
            reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=http1.BUFFER)
            for turn in range(len(rollout.seeds))[self._load.turns]:
                body = api.from_chat(rollout.body(turn, stream=stream))
                writer.write(_REQUEST % (path, port, self._key, len(body), body))
                (_, status, *_), reply = await http1.read_message(reader)
                result.prompt_tokens += _prompt_tokens(status, reply, api)
                result.latencies.append(self._now() - sent)
                if (sent := self._now()) >= self._load.seconds:
                    break
        except asyncio.CancelledError:
            result.abandoned.append(self._now() - sent)
            raise
        finally:
            if writer:
                writer.transport.abort()
