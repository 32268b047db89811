"""From a gateway's records to rows with images, and how well those explain the logprobs."""

from rollfit.training import BatchOptions, Client
from tests.support.tiny_vision import WINDOW

EXACT = 1e-3


def finished(gateway, *rollouts, step=0, read="samples"):
    for number, name in enumerate(rollouts):
        gateway.finish(name, reward=number, group_id=f"g{step}", step=step).raise_for_status()
    options = BatchOptions(max_prompt_tokens=WINDOW, max_response_tokens=WINDOW, media="images")
    with Client(gateway.url) as client:
        return getattr(client, read)(step, options)


def largest_gap(vision, row):
    again = vision.logprobs(row.prompt, row.response, row.images)
    return abs(row.logprobs - again)[row.mask == 1].max()
