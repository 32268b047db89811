"""Let verl's losses take a micro-batch that has no token with loss.

Distillation's and `bypass_mode`'s raise on one, as they work out their metrics. verl makes its
micro-batches on the workers, by length alone, so a masked row can be all that one holds.
"""

import functools
from collections.abc import Callable
from typing import Any

from omegaconf import DictConfig
from tensordict import TensorDict
from verl.trainer.distillation import distillation_ppo_loss
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.metric import AggregationType, Metric
from verl.workers.utils.losses import ppo_loss


def allow_masked_micro_batches(actors: Any, config: DictConfig) -> None:
    """Give the actor's workers the loss that they would make for themselves, with a guard."""
    actor = config.actor_rollout_ref.actor
    if config.distillation.enabled:
        distillation = omega_conf_to_dataclass(config.distillation)
        loss = functools.partial(distillation_ppo_loss, distillation_config=distillation)
    elif actor.policy_loss.loss_mode == "bypass_mode":
        loss = ppo_loss
    else:
        return
    actors.set_loss_fn(functools.partial(_guarded, loss, config=omega_conf_to_dataclass(actor)))


def _guarded(loss: Callable[..., Any], *, data: TensorDict, **arguments: Any) -> Any:
    """The loss still runs, on one token, since every rank must take part in its collectives."""
    # Distillation also calls its loss from within the forward pass, for the logits alone.
    if "student_logits" in arguments or data["response_mask"].values().any():
        return loss(data=data, **arguments)
    mask = data["response_mask"].clone()
    mask.values()[0] = 1
    value, metrics = loss(data=data.copy().set("response_mask", mask), **arguments)
    for metric in metrics.values():
        if isinstance(metric, Metric) and metric.aggregation == AggregationType.SUM:
            metric.values = [0.0]  # its share of the mini-batch's loss
    return value * 0, metrics
