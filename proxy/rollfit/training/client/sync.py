"""The blocking client. AsyncClient runs these same methods on threads."""

import asyncio
import hashlib
import heapq
import operator
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, Self, TypeVar, Unpack, get_args
from urllib.parse import urlencode

from msgspec import Struct

from rollfit.core.errors import ConfigError
from rollfit.core.record import Call, Mode, Progress, Rollout, RolloutEnding, RolloutMode
from rollfit.core.step import Taken
from rollfit.training import files
from rollfit.training.batch import Batch, batch_of
from rollfit.training.client import arguments, reading, weights
from rollfit.training.client.arguments import path_segment, roots
from rollfit.training.client.checks import (
    check_count,
    check_sound,
    counted,
    expectation,
    turn_rewards_problem,
)
from rollfit.training.client.connection import AdminKey, Connection, on_all
from rollfit.training.client.opened import OpenedRollout, OpenKeywords, leave, open_rollout
from rollfit.training.client.reading import stream
from rollfit.training.errors import TurnRewardsError
from rollfit.training.options import ANY_OPTIONS, BatchOptions, check_one_of, finite
from rollfit.training.samples import Row, Samples, samples
from rollfit.training.samples.metrics import validation_metrics
from rollfit.training.samples.packing import pack
from rollfit.training.samples.sample import score_validation
from rollfit.training.samples.step_record import training_of

T = TypeVar("T")


class _FinishAnswer(Struct):
    calls: int


class _DiscardAnswer(Struct):
    finished: int
    unfinished: int


class Client:
    """Opens, finishes and reads one run's rollouts. Safe to share among threads, and to pickle.

    A gateway that does not answer is retried for `retry_seconds`. After that the call raises
    GatewayError: it never returns what only the others had.
    """

    def __init__(
        self,
        urls: str | Sequence[str],
        *,
        run: str | None = None,
        admin_key: AdminKey = None,
        timeout: float = 60.0,
        retry_seconds: float = 120.0,
    ) -> None:
        self.urls = tuple(roots(urls, "gateway"))
        self.run = arguments.run(run)
        self.admin_key = admin_key or os.environ.get("ROLLFIT_ADMIN_KEY")
        self._limits: dict[str, Any] = {"timeout": timeout, "retry_seconds": retry_seconds}
        self._connection = Connection(self.admin_key, timeout, retry_seconds)
        self._updates = weights.Updates(self._connection, self.urls, self.run)
        for url in self.urls:
            files.fetch_as(self._connection, url)

    def gateway(self, rollout_id: str) -> str:
        """The gateway of a rollout: the same in every process that has these URLs, in any order."""
        name = path_segment(rollout_id)

        # Rendezvous hashing: a gateway that leaves the list moves no other gateway's rollouts.
        def weight(url: str) -> bytes:
            return hashlib.sha256(f"{url} {name}".encode()).digest()

        return max(self.urls, key=weight)

    def base_url(
        self, rollout_id: str, attempt_id: str | None = None, *, mode: Mode = "train"
    ) -> str:
        """The `base_url` for the OpenAI client of this rollout's agent, or of its judge."""
        check_one_of(mode, "mode", get_args(Mode))
        url = f"{self.gateway(rollout_id)}/rollouts/{path_segment(rollout_id)}"
        if attempt_id is not None:
            url += f"/attempts/{path_segment(attempt_id)}"
        if mode != "train":
            url += f"/{mode}"
        return f"{url}/v1"

    @contextmanager
    def rollout(
        self, rollout_id: str | None = None, **opening: Unpack[OpenKeywords]
    ) -> Iterator[OpenedRollout]:
        """Open a rollout, as `open` does. Leaving the block finishes it, even by an exception."""
        rollout = open_rollout(self, rollout_id, opening)
        try:
            yield rollout
        except BaseException as raised:
            cancelled = isinstance(raised, KeyboardInterrupt | asyncio.CancelledError)
            leave(self, rollout, raised, cancelled=cancelled)
            raise
        leave(self, rollout, None, cancelled=False)

    def open(
        self,
        rollout_id: str | None = None,
        *,
        group_id: str | None = None,
        step: int | None = None,
        task_id: str | None = None,
        mode: RolloutMode | None = None,
        model: str | None = None,
        sampling: Mapping[str, Any] | None = None,
        max_calls: int | None = None,
        max_sampled_tokens: int | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> str:
        """Decide a rollout before its first call, and return its id, which is random by default.

        An id that has been played raises ConflictError.
        """
        if rollout_id is None:
            rollout_id = secrets.token_hex(16)  # drawn here, since the id chooses the gateway
        body = arguments.given(
            rollout_id=str(rollout_id),
            run=self.run,
            group_id=arguments.text(group_id),
            step=arguments.whole(step),
            task_id=arguments.text(task_id),
            mode=arguments.text(mode),
            model=arguments.text(model),
            sampling=arguments.json_object(sampling, "sampling"),
            max_calls=arguments.whole(max_calls),
            max_sampled_tokens=arguments.whole(max_sampled_tokens),
            metadata=arguments.json_object(metadata, "metadata"),
        )
        self._connection.request("POST", f"{self.gateway(rollout_id)}/rollfit/rollouts", dict, body)
        return str(rollout_id)

    def finish(
        self,
        rollout_id: str,
        reward: float | None,
        *,
        group_id: str | None = None,
        step: int | None = None,
        attempt_id: str | None = None,
        mode: RolloutMode | None = None,
        scores: Mapping[str, float] | None = None,
        turn_rewards: Iterable[float | None] | None = None,
        metadata: Mapping[str, Any] | None = None,
        ending: RolloutEnding | None = None,
        opened: bool = False,
    ) -> int:
        """Close a rollout and return its number of calls. None is the reward of an agent that died.

        A repeat is fine. Other values, or ones that contradict the opening, raise ConflictError.
        With `opened`, so does a rollout that is no longer open, as after a discard.
        Turn rewards that fit no turns raise ConfigError, once it is finished without them.
        """
        body = arguments.given(
            opened=bool(opened) or None,
            reward=arguments.reward(reward),
            group_id=arguments.text(group_id),
            step=arguments.whole(step),
            attempt_id=arguments.text(attempt_id),
            run=self.run,
            mode=arguments.text(mode),
            ending=ending,
            scores=arguments.scores(scores),
            turn_rewards=arguments.turn_rewards(turn_rewards),
            metadata=arguments.json_object(metadata, "metadata") or None,
        )
        gateway = self.gateway(rollout_id)
        problem = None
        if "turn_rewards" in body:
            problem = turn_rewards_problem(self._connection, gateway, str(rollout_id), body)
        if problem:
            del body["turn_rewards"]
        url = f"{gateway}/rollfit/rollouts/{path_segment(rollout_id)}/finish"
        finished = self._connection.request("POST", url, _FinishAnswer, body)
        if problem:
            raise TurnRewardsError(f"{problem} The rollout was finished without them.")
        return finished.calls

    def discard(self, *, from_step: int) -> int:
        """After a restart from a checkpoint: leave out of all later batches what is played again.

        That is this run's rollouts from that step on, and its unfinished ones. Returns how many.
        """
        body = arguments.given(
            from_step=arguments.whole(from_step), run=self.run, cache_salt=weights.new_salt()
        )
        answers = self._ask_all("POST", "discard", _DiscardAnswer, body)
        return sum(answer.finished + answer.unfinished for answer in answers)

    def read(
        self, after: Mapping[str, int] | None = None, *, step: int | None = None
    ) -> tuple[list[Rollout], dict[str, int]]:
        """The rollouts finished since the cursor `after`, oldest first, and the next cursor."""
        step = arguments.whole(step)
        cursor = dict(after or {})
        if unknown := cursor.keys() - set(self.urls):
            raise ConfigError(f"The cursor is of other gateways: {sorted(unknown)}. Start without.")

        def read_one(url: str) -> list[Rollout]:
            found = []
            cursor.setdefault(url, 0)
            for page in reading.rollout_pages(self._connection, url, self.run, step, cursor[url]):
                found += page.rollouts
                cursor[url] = page.next
            return found

        by_gateway = on_all(self.urls, read_one)
        oldest_first = heapq.merge(*by_gateway, key=operator.attrgetter("finished_at"))
        return list(oldest_first), cursor

    def rollouts(
        self, step: int | None = None, *, expected: int = 0, at_least: int = 0
    ) -> list[Rollout]:
        """The finished rollouts of `step`, or all of them.

        Another number of training rollouts than `expected`, or fewer than `at_least`, is an error.
        """
        wanted = expectation(expected, at_least)
        found, _ = self.read(step=step)
        check_count(found, step, wanted)
        return found

    def calls(self, rollout_id: str, *, ids: bool = True) -> list[Call]:
        """Every call of a rollout, finished or not, from whichever gateways took them.

        With `ids=False`, gateways need not send prompt ids and requests, which are most of it.
        """
        read_one = partial(reading.calls, self._connection, rollout_id=rollout_id, ids=ids)
        by_gateway = on_all(self.urls, read_one)
        oldest_first = heapq.merge(*by_gateway, key=operator.attrgetter("timing.started_at"))
        return list(oldest_first)

    def batch(
        self, step: int | None, options: BatchOptions, *, expected: int = 0, at_least: int = 0
    ) -> Batch:
        """One batch from all gateways. The drop rate and the timings are those of their sum.

        With neither `expected` nor `at_least`, all that were opened for the step must be finished.
        """
        return batch_of(self.samples(step, options, expected=expected, at_least=at_least))

    def samples(
        self, step: int | None, options: BatchOptions, *, expected: int = 0, at_least: int = 0
    ) -> Samples:
        """The rows of `batch`, unpadded."""
        step = arguments.whole(step)
        wanted = expectation(expected, at_least)
        soundness = partial(reading.soundness, self._connection, run=self.run, step=step)
        check_sound(on_all(self.urls, soundness), step, wanted)
        rollouts = stream(self._connection, self.urls, self.run, step)
        found = samples(counted(rollouts, step, wanted), options, step=step)
        self.record_step(step, found)
        return found

    def record_step(
        self,
        step: int | None,
        samples: Samples,
        rows: Iterable[Row] | None = None,
        advantages: Mapping[str, float] | None = None,
    ) -> None:
        """Keep how a step is trained, so that `show`, `view` and `report` give the same figures.

        `rows` are those that the trainer got, if not all. `advantages`, by rollout id, are its own,
        if they are not GRPO's. A rollout that was opened for another step moves to this one.
        """
        step = arguments.whole(step)
        rollouts = [scored.rollout for scored in samples.tries]
        taken = Taken(
            training=training_of(samples, rows, advantages),
            moved=[each.rollout_id for each in rollouts if step not in (None, each.step)],
            cache_salt=weights.new_salt(),
        )
        self._ask_all("POST", "step", dict, arguments.given(run=self.run, step=step, taken=taken))

    def validation(self, step: int | None) -> dict[str, float]:
        """The numbers of a step's validation rollouts, flat, as in a batch's metrics."""
        step = arguments.whole(step)
        read_one = partial(reading.validation, self._connection, run=self.run, step=step)
        rollouts = chain.from_iterable(on_all(self.urls, read_one))
        return validation_metrics(score_validation(map(pack, rollouts), ANY_OPTIONS))

    def pause(self, timeout: float = 60.0) -> bool:
        """Hold this run's new calls. True if those in flight ended within `timeout` seconds."""
        return self._updates.pause(finite(timeout, "timeout"))

    def progress(self, rollout_id: str) -> Progress:
        """How an opened rollout has fared so far, such as for how long pauses have held it."""
        url = f"{self.gateway(rollout_id)}/rollfit/rollouts/{path_segment(rollout_id)}/progress"
        return self._connection.request("GET", url, Progress)

    def resume(self, weight_version: str | int | None = None) -> None:
        """Let calls go on everywhere. Their records name `weight_version`.

        No later call uses a prefix cache of earlier weights. If a gateway lost its pause, as with
        its store, this raises GatewayError once all have resumed.
        """
        if not isinstance(weight_version, str):
            weight_version = arguments.whole(weight_version)
        self._updates.resume(weight_version)

    def set_upstreams(self, upstreams: str | Sequence[str]) -> None:
        """Replace the vLLM servers behind every gateway. Another run's raise ConflictError."""
        body = arguments.given(upstreams=roots(upstreams, "upstream"), run=self.run)
        self._ask_all("PUT", "upstreams", dict, body)

    def status(self) -> dict[str, dict[str, Any]]:
        """Each gateway's `/rollfit/status`, by its URL."""
        answers = self._ask_all("GET", f"status?{urlencode(arguments.given(run=self.run))}", dict)
        return dict(zip(self.urls, answers, strict=True))

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        admin_key = self._connection.keys_for(self.urls)
        rebuild = partial(Client, run=self.run, admin_key=admin_key, **self._limits)
        return rebuild, (self.urls,)

    def _ask_all(self, method: str, route: str, shape: type[T], body: Any = None) -> list[T]:
        def ask_one(url: str) -> T:
            return self._connection.request(method, f"{url}/rollfit/{route}", shape, body)

        return on_all(self.urls, ask_one)
