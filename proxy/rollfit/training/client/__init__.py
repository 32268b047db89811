"""The trainer's client for one gateway or many.

sync          `Client`, which blocks
asynchronous  `AsyncClient`, which runs the same methods on threads
opened        a rollout inside `with client.rollout()`, and how it is finished
commands      what `rollout.run` starts, and how that is ended
weights       pausing and resuming all gateways around a weight update
reading       calls and rollouts, a page at a time
checks        whether what was read is what the trainer played
arguments     the trainer's values as JSON and as parts of a URL
connection    requests, with the admin key and retries
"""

from rollfit.training.client.asynchronous import AsyncClient
from rollfit.training.client.opened import OpenedRollout
from rollfit.training.client.sync import Client

__all__ = ["AsyncClient", "Client", "OpenedRollout"]
