"""The rollout hooks for Agent Lightning 1.0.

A hook can add events and remove none. But of the calls with one prompt the trainer keeps only the
last, and it skips a call with no reply. So an empty call with a turn's prompt takes its loss.
"""

import logging
import sys
import traceback
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from agentlightning.hooks import RolloutHooks, TraceWriter
from agentlightning.schemas import DEFAULT_ATTEMPT_ID, Event, Rollout

from rollfit.core.errors import ConfigError, RollfitError
from rollfit.training.agl_attempts import (
    JudgedAttempt,
    StepCheck,
    check_client,
    read_attempt,
    verdict_options,
)
from rollfit.training.client import Client
from rollfit.training.options import trainers_sampling
from rollfit.training.samples.checks import UntrainableError
from rollfit.training.samples.scoring import leaves_its_group, why_no_loss

logger = logging.getLogger(__name__)


class Hooks(RolloutHooks):  # type: ignore[misc]
    """Rewards an agent that died, and keeps from the trainer the turns that would train wrongly.

    Subclass it in the file that `agentlightning.hooks` names, as `agl1.Hooks`: that file may hold
    only one hooks class, imported ones included. `client` lists every gateway that the agents use.
    `options` are those of BatchOptions that need no more than one rollout's records.
    """

    def __init__(self, client: Client, *, overflow_reward: float, **options: Any) -> None:
        check_client(client)
        self._client = client
        self._config = _trainers_config()
        self._options = verdict_options(self._config, overflow_reward, options)
        self._step = StepCheck(self._config, self._options)

    def on_startup(self, store: Any | None = None) -> None:
        # The trainer swallows the other hooks' errors, so a wrong URL or key must show here.
        limit = _longest_prompt(self._config)
        for url, status in self._client.status().items():
            cap = status["max_prompt_tokens"]
            if cap is None or cap > limit:
                raise ConfigError(
                    f"The trainer discards a row whose prompt is over {limit} tokens, and the "
                    f"gateway at {url} allows more. Give it --max-prompt-tokens {limit}."
                )

    def on_succeeded(
        self, rollout: Rollout, events: dict[str, list[Event]], store: TraceWriter
    ) -> None:
        every = [event for each in events.values() for event in each]
        if rollout.is_train:
            self._check_temperature(every)
        self._finish(rollout, store, rewarded=any(event.event_type == "reward" for event in every))

    def on_failed(self, rollout: Rollout, store: TraceWriter) -> None:
        # This hook is shown no events, so a reward from before the agent died is overridden.
        self._finish(rollout, store, rewarded=False)

    def _check_temperature(self, events: Iterable[Event]) -> None:
        """agl-server sets each call's temperature, from a setting that the trainer never reads."""
        assumed = (trainers_sampling(self._options) or {}).get("temperature", 1.0)
        requests = (each.data["request"] for each in events if each.event_type == "model_request")
        others = {request["temperature"] for request in requests} - {assumed}
        if others and self._options.other_sampling != "keep":
            _stop(
                ConfigError(
                    f"agl-server samples at a temperature of {min(others)}, and the trainer takes "
                    f"its logprobs at {assumed}. Start agl-server with "
                    f"default_proxy.train.temperature={assumed}, or give the hooks "
                    'other_sampling="keep".'
                )
            )

    def _finish(self, rollout: Rollout, store: TraceWriter, *, rewarded: bool) -> None:
        ids = rollout.rollout_id, rollout.status.last_attempt_id or DEFAULT_ATTEMPT_ID
        stand_in = 0.0 if rewarded else None  # only whether there is one matters
        attempt = read_attempt(self._client, *ids, self._options, reward=stand_in, overridden=True)
        facts = attempt.facts
        if facts.given_reward and facts.reward is not None:
            reason = facts.refusal or "no_reward"
            reward = {"value": float(facts.reward), "source": "rollfit", "reason": reason}
            store.add_event(*ids, "reward", reward)
        if attempt.is_validation or not rollout.is_train:
            return
        for prompt in self._prompts_to_erase(attempt, *ids):
            empty = {"response": {"prompt_token_ids": prompt, "choices": []}, "source": "rollfit"}
            store.add_event(*ids, "model_request", empty)
        for warning in _warnings(attempt):
            logger.warning("Rollout %s %s.", rollout.rollout_id, warning)
        try:
            self._step.add(attempt.as_scored(_reason(attempt)))
        except UntrainableError as error:
            _stop(error)

    def _prompts_to_erase(
        self, attempt: JudgedAttempt, rollout_id: str, attempt_id: str
    ) -> list[list[int]]:
        """The prompts whose last turn must carry no loss."""
        unwanted = set(attempt.verdicts)
        if leaves_its_group(attempt.facts):
            unwanted.update(attempt.calls)
        if not unwanted:
            return []  # and no prompt's ids are fetched
        last = {
            tuple(call.prompt_token_ids): call.response_id
            for call in self._client.calls(rollout_id)
            if call.attempt_id == attempt_id and call.prompt_token_ids and not call.placeholder
        }
        return [list(prompt) for prompt, response_id in last.items() if response_id in unwanted]


def _trainers_config() -> Any:
    """Hooks are given none, so it is read from the trainer that is loading them."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "_ensure_hooks":
            return frame.f_locals["self"].config
    raise ConfigError(
        "These hooks need the trainer's configuration. Let the trainer make them: start it with "
        "agentlightning.hooks= and the path of their file."
    )


def _longest_prompt(config: Any) -> int:
    aggregator = config.agentlightning.trace_aggregator
    if aggregator.level == "trajectory":
        return int(aggregator.trajectory_max_prompt_length)
    return int(config.data.max_prompt_length)


def _stop(error: RollfitError) -> NoReturn:
    """End the run. The trainer would only print a hook's Exception, and train on."""
    logger.error("%s", error)
    raise SystemExit(error)


def _reason(attempt: JudgedAttempt) -> str | None:
    """Why the rollout was dropped, or carries no loss."""
    facts = attempt.facts
    if facts.refusal:
        return facts.refusal
    if facts.reward is None:
        return "no_reward"
    if attempt.calls.keys() - attempt.verdicts.keys():
        return None
    reasons = [verdict.reason for verdict in attempt.verdicts.values() if verdict.at_stake]
    return why_no_loss(reasons, facts)


def _warnings(attempt: JudgedAttempt) -> Iterator[str]:
    reason = _reason(attempt)
    if leaves_its_group(attempt.facts) or attempt.calls.keys() <= attempt.verdicts.keys():
        yield f"has no turn to train on ({reason}), so it leaves its group"
    elif reasons := {verdict.reason for verdict in attempt.verdicts.values()}:
        yield f"has turns that carry no loss ({', '.join(sorted(reasons))})"
    if any("repeated_prompt" in call.notes for call in attempt.calls.values()):
        yield "had turns cut to the same prompt, of which the trainer keeps only the last"
