"""Tell the trainer of something that is no error, and that may spoil its run."""

import logging
import warnings

log = logging.getLogger("rollfit.training")


def alert(message: str) -> None:
    """Both ways, since trainers often silence one of them."""
    log.warning(message)
    warnings.warn(message, RuntimeWarning, stacklevel=2)
