"""verl: the plug-in for its own `main_ppo`, and a DataProto for a trainer of the user's.

The plug-in fills two hooks of verl's configuration, since neither is enough. Only the agent loop
manager is given the prompts, and only the sampler's numbers reach verl's logger.

    switch        the one line that fills both
    refusals      set-ups that would train wrongly
    settings      what becomes of each of verl's settings
    translations  moves those that only verl's own agent loops read
    check         `rollfit check verl`
    config        the options, the job and the sampling, from verl's configuration
    manager       in the trainer's process: the gateways, and a worker for each group
    worker        plays a group, and puts its rows into verl's queue
    grading       has verl's reward workers score a play that returned no reward
    rows          samples as verl's rows
    attachments   the images of tasks and of rows, and the routed experts of rows
    sampler       follows each group into a step, checks the step and logs it
    weights       pauses the gateways around verl's updates, and tells them of its servers
    advantages    runs verl's estimators on whole rollouts
    updates       gives every mini-batch its share of the rollouts with loss
    losses        lets verl's losses take a micro-batch that has no loss
    data_proto    no part of the plug-in, and the only module that older verls can import
"""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollfit.training.verl.data_proto import concat, to_data_proto

__all__ = ["concat", "to_data_proto"]

# Each is imported on first use, since the classes need verl 0.9 and TransferQueue.
_MODULES = {
    "Manager": "manager",
    "Plugin": "switch",
    "Sampler": "sampler",
    "concat": "data_proto",
    "to_data_proto": "data_proto",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{__name__}.{_MODULES[name]}:{name}")
