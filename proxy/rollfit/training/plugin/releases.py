"""Which releases of vLLM a plug-in gives the middleware to."""

import importlib.metadata

from packaging.specifiers import SpecifierSet

VLLM_RELEASES = ">=0.24,<0.37"  # in which the middleware works


def vllm_takes_the_middleware() -> bool:
    """`rollfit check` may run where vLLM is not installed. Each trainer pins one that does."""
    try:
        installed = importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        return True
    return SpecifierSet(VLLM_RELEASES).contains(installed, prereleases=True)
