"""Let SGLang import the GPU libraries that it names but, for text on a CPU, hardly calls.

It starts several processes, so this is a sitecustomize. One kernel is needed and has a stand-in:
the hash that turns a call's seed into dice.
"""

import os
import runpy
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

ABSENT = [
    "sgl_kernel",
    "torchvision",
    "sglang.srt.multimodal.exact_gpu_image_preprocess",
    "sglang.kernels.ops.sampling.murmur_hash",
]
SEES = "TEST_VISION_PACKAGES" in os.environ
if SEES:  # such a model needs the real torchvision
    ABSENT.remove("torchvision")
    runpy.run_path(Path(__file__).parents[3] / "support/vision_shim/sitecustomize.py")


def murmur_hash32(seeds, positions, columns):
    import torch

    rows = []
    for row in zip(seeds.tolist(), positions.tolist(), strict=True):
        dice = torch.Generator().manual_seed(hash(row))
        rows.append(torch.randint(2**32, columns.shape, generator=dice))
    return torch.stack(rows)


class Empty(ModuleType):
    murmur_hash32 = staticmethod(murmur_hash32)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return MagicMock(name=f"{self.__name__}.{name}")


class Kernels:
    """Qwen3-VL's processor imports other models, which name these. To call one is an error."""

    def __getattr__(self, name):
        if not name.endswith("_cpu"):
            raise AttributeError(name)


class Finder:
    def find_spec(self, name, path=None, target=None):
        if name == "sglang.srt.models.qwen3_5" and SEES:
            sys.modules["torch"].ops.sgl_kernel = Kernels()
        is_absent = name in ABSENT or name.partition(".")[0] in ABSENT
        # transformers must go on finding that there is no torchvision.
        if is_absent and importer().startswith("sglang"):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Empty(spec.name)

    def exec_module(self, module):
        pass


def importer():
    frame = sys._getframe(2)
    while "importlib" in frame.f_globals.get("__name__", ""):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "")


sys.meta_path.insert(0, Finder())
