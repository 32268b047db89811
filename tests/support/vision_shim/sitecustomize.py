"""Lets torchvision work beside any PyTorch. vLLM and Ray start processes, hence a sitecustomize.

Its compiled operators load only into the CUDA build that they were made for. Image processors need
only its transforms, which are plain Python, so the operators are never loaded.
"""

import os
import sys
from types import ModuleType

sys.path.append(os.environ["TEST_VISION_PACKAGES"])  # last, so that an environment keeps its trl

for name in ("_meta_registrations", "_autograd_registrations", "extension"):
    sys.modules[f"torchvision.{name}"] = ModuleType(f"torchvision.{name}")
extension = sys.modules["torchvision.extension"]
extension._has_ops = extension._assert_has_ops = extension._load_library = lambda *_: False
