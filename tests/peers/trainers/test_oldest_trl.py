"""The manual's script, and images, on the oldest TRL that the extra allows."""

import subprocess
from pathlib import Path

import pytest

from tests.support.servers import environment

TESTS = "each_step_trains or ledger_is_logged or evaluation_dataset or newest_weights"


@pytest.mark.variant
@pytest.mark.parametrize(
    ("file", "tests"),
    [("test_trl_plugin.py", TESTS), ("test_trl_images.py", "")],
    ids=["page", "images"],
)
def test_it_trains_on_trl_1_20(file, tests):
    python = environment("trl-1.20") / "bin/python"
    version = subprocess.check_output([python, "-c", "import trl; print(trl.__version__)"])
    assert version.strip() == b"1.20.0"
    suite = Path(__file__).with_name(file)
    subprocess.run([python, "-m", "pytest", "-q", "--tb=short", suite, "-k", tests], check=True)
