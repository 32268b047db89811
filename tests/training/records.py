"""Records written by hand, for the batch builder."""

import itertools

from rollfit.core.record import Call, Choice, Rollout
from rollfit.training import BatchOptions, build_batch

INVENTED = 999  # the token of every placeholder
_serial = itertools.count()


def choice(reply, **fields):
    logprobs = [-token / 1024 for token in reply or ()]
    return Choice(**{"token_ids": reply, "logprobs": logprobs, **fields})


def call(prompt, *replies, **fields):
    choices = [reply if isinstance(reply, Choice) else choice(reply) for reply in replies]
    return Call(
        **{"id": f"call-{next(_serial)}", **fields}, prompt_token_ids=prompt, choices=choices
    )


def placeholder(reason="prompt_too_long"):
    flags = {"outcome": "dropped", "is_drop": True, "drop_reason": reason, "placeholder": True}
    return call([INVENTED], choice([INVENTED], finish_reason="length"), **flags)


def failure(reason, **fields):
    return call(None, outcome="dropped", is_drop=True, drop_reason=reason, **fields)


def rollout(reward, *calls, **fields):
    fields = {"rollout_id": f"rollout-{next(_serial)}", "group_id": "task", **fields}
    return Rollout(reward=reward, calls=list(calls), **fields)


def healthy(reward=1.0, **fields):
    return rollout(reward, call([1, 2], [3, 4]), **fields)


def options(**changes):
    return BatchOptions(**{"max_prompt_tokens": 8, "max_response_tokens": 8, **changes})


def build(*rollouts, step=None, **changes):
    return build_batch(rollouts, options(**changes), step=step)


def rows(batch):
    """Each row without its padding, as (prompt, response, mask)."""
    split = batch["prompts"].shape[1]
    attended = batch["attention_mask"].astype(bool)
    return [
        (
            prompt[seen[:split]].tolist(),
            response[seen[split:]].tolist(),
            mask[seen[split:]].tolist(),
        )
        for prompt, response, mask, seen in zip(
            batch["prompts"], batch["responses"], batch["response_mask"], attended, strict=True
        )
    ]


def rewards(batch):
    return batch["token_level_scores"].sum(axis=1).tolist()


def advantages(batch):
    tokens = batch["response_mask"].sum(axis=1).clip(min=1)
    return (batch["advantages"].sum(axis=1) / tokens).tolist()


def metric(batch, name):
    return batch.metrics[f"rollfit/{name}"]


def untrained(batch):
    """The ledger's reasons that took a token."""
    start = "rollfit/tokens/untrained/"
    metrics = getattr(batch, "metrics", batch)
    return {k.removeprefix(start): v for k, v in metrics.items() if k.startswith(start) and v}
