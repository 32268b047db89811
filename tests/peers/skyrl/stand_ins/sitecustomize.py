"""Every process of the suite starts with this, since its folder is on their PYTHONPATH."""

import importlib.util
import sys
import typing
from pathlib import Path

import typing_extensions

# SkyRL asks for Python 3.12, and gives pydantic a TypedDict that needs it.
typing.TypedDict = typing_extensions.TypedDict


class GpuWorkers:
    """Finds cpu_workers.py in place of the FSDP workers, which SkyRL imports when it needs them."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "skyrl.backends.skyrl_train.workers.fsdp.fsdp_worker":
            return None
        stand_in = Path(__file__).with_name("cpu_workers.py")
        return importlib.util.spec_from_file_location(name, stand_in)


sys.meta_path.insert(0, GpuWorkers)
