"""The placeholder for one refused call, with the ids that its trainer will not train on."""

from rollfit.core.drop import Drop
from rollfit.core.placeholder import Placeholder
from rollfit.gateway.models import Model
from rollfit.gateway.stages import Asked


def placeholder_for(asked: Asked, model: Model, drop: Drop) -> Placeholder:
    arrival = asked.arrival
    filler = end = 0  # with no tokenizer, this is the one id that every vocabulary has
    if model.counter:
        filler = model.counter.filler_id
        end = model.counter.eos_id or 0
    longest_prompt = model.budget.window  # the trainer's own cap may be above the gateway's
    if longest_prompt and model.budget.prompt_cap:
        longest_prompt = max(longest_prompt, model.budget.prompt_cap)
    prompt_ids, reply_ids = arrival.profile.placeholder_ids(longest_prompt, filler, end)
    return Placeholder(
        request=asked.request,
        profile=arrival.profile,
        drop=drop,
        call_id=arrival.id,
        created=int(arrival.started_at),
        model=asked.model_name or model.name,
        prompt_ids=prompt_ids,
        reply_ids=reply_ids,
    )
