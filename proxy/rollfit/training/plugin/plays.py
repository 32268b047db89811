"""Find the user's `play(base_url, task)`."""

import functools
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rollfit.core.errors import ConfigError
from rollfit.training import keys

Play = Callable[[str, Any], Any]


def load_play(play: object) -> Play:
    """From a function, "package.module:function" or "path/to/file.py:function"."""
    keys.hide_from_tools()  # first, since a module may start its tools as it is imported
    found = _by_name(play) if isinstance(play, str) else play
    try:
        inspect.signature(found).bind("base_url", "task")  # type: ignore[arg-type]
    except TypeError as error:
        raise ConfigError(f"play must be a function of (base_url, task): {error}.") from None
    assert callable(found)
    return found


def _by_name(name: str) -> object:
    source, _, function = name.rpartition(":")
    try:
        if source.endswith(".py"):
            return getattr(_module_at(Path(source).expanduser().resolve()), function)
        return pkgutil.resolve_name(name)
    except (ImportError, OSError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"Cannot load play from {name!r}: {error}. Name it as path/to/file.py:function or "
            "package.module:function, in a place that every process of the trainer can read."
        ) from error


@functools.cache
def _module_at(path: Path) -> object:
    """As under `python file.py`, it can import the modules beside it."""
    name = f"rollfit_play_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    return module
