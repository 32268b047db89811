import subprocess
import sys

import pytest

from tests.support.servers import MODEL, ROOT

TWO_AT_ONCE = f"""
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from rollfit.prompts.pretrained import load_tokenizer

load = partial(load_tokenizer, rebuilt=True, trust_remote_code=False)
assert all(ThreadPoolExecutor(2).map(load, [{MODEL!r}] * 2))
"""


@pytest.mark.slow
def test_two_threads_can_be_the_first_to_load_a_tokenizer():
    subprocess.run([sys.executable, "-c", TWO_AT_ONCE], cwd=ROOT / "proxy", check=True)
