"""Lets vLLM report routed experts on a CPU. It starts several processes, hence a sitecustomize."""

import os
from types import SimpleNamespace

# 0.32 reports them only from its second model runner, whose bookkeeping is written in Triton.
# Triton has no CPU backend, but once one is listed, its interpreter runs those kernels with numpy.
if os.environ.get("TRITON_INTERPRET") == "1":
    from triton.backends import backends

    driver = SimpleNamespace(is_active=lambda: False)
    backends["cpu"] = SimpleNamespace(driver=driver, compiler=None)
