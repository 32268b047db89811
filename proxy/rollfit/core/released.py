"""Records as the first release's client can read them.

That client refuses a reason, note or mode that it does not know, and a trainer is not upgraded
together with its sidecars. So newer values go only to clients that ask for them.
"""

from msgspec.structs import replace

from rollfit.core.record import Call, DropReason, Mode, Rollout

_NEAREST_REASON: dict[DropReason | None, DropReason] = {
    "gateway_full": "aborted",
    "gateway_fault": "aborted",
}
_NEAREST_MODE: dict[Mode, Mode] = {"judge": "val"}
_RELEASED_NOTES = frozenset(
    {
        "uncounted",
        "count_mismatch",
        "first_turn_too_long",
        "first_call_dropped",
        "refitted",
        "rerun",
        "repeated_prompt",
        "prompt_ids_missing",
        "reply_ids_missing",
        "logprobs_missing",
    }
)


def call_in_released_values(call: Call) -> Call:
    return replace(
        call,
        drop_reason=_NEAREST_REASON.get(call.drop_reason, call.drop_reason),
        mode=_NEAREST_MODE.get(call.mode, call.mode),
        notes=[note for note in call.notes if note in _RELEASED_NOTES],
    )


def rollout_in_released_values(rollout: Rollout) -> Rollout | None:
    """That client knows a validation rollout only by its calls, all of which are `val`.

    None is a rollout that it cannot be shown without taking it for a training one.
    """
    calls = [call_in_released_values(call) for call in rollout.calls if call.mode != "judge"]
    if rollout.mode == "val":
        calls = [replace(call, mode="val") for call in calls]
        if not calls:
            return None
    return replace(rollout, calls=calls)
