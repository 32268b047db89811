"""A row's routed experts, for a trainer that replays them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollfit.core.errors import ConfigError
from rollfit.training.samples import Row

_TOP_K_NAMES = ("num_experts_per_tok", "top_k_experts")  # as vLLM finds it


def stand_in_route(model_config: Any) -> NDArray[np.uint8]:
    """(1, layers, top-k), for a minimal row, which no server ran. From transformers' configuration.

    Its experts are distinct, since Megatron's dispatcher needs top-k slots for each token.
    """
    config = model_config.get_text_config()
    top_k = next(filter(None, (getattr(config, name, None) for name in _TOP_K_NAMES)), None)
    if top_k is None:
        raise ConfigError(
            f"The trainer is set to replay routed experts, and its model ({config.model_type}) "
            "has none. Turn routing replay off."
        )
    return np.tile(np.arange(top_k, dtype=np.uint8), (1, config.num_hidden_layers, 1))


def routes_of(row: Row, stand_in: NDArray[np.uint8]) -> NDArray[Any]:
    """One for each token but the last. A trainer would silently fill a shorter array."""
    if row.minimal:
        return stand_in
    routes = row.routed_experts
    needed = (len(row.prompt) + len(row.response) - 1, *stand_in.shape[1:])
    if routes is None or routes.shape != needed:
        found = "no routed experts" if routes is None else f"routed experts of {routes.shape}"
        raise ConfigError(
            f"A row has {found}, and the trainer needs {needed} for its tokens, layers and top-k. "
            "Start every gateway with --routed-experts, and serve the trainer's own model."
        )
    return routes
