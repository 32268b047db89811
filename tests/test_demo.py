import re
import subprocess

import pytest

from tests.support.servers import ROOT


@pytest.mark.slow
@pytest.mark.timeout(1800)  # it may have to install vLLM first
def test_the_demo_shows_real_400s_a_clamp_a_cut_and_a_drop():
    output = subprocess.check_output([ROOT / "scripts/demo"], text=True, cwd="/")
    assert len(re.findall(r"400 on turn \d +finished in", output)) == 3
    assert "maximum context length is 512" in output
    assert re.search(r"clamped +max_tokens 384 -> \d+", output)
    assert re.search(r"truncated +prompt \d+ -> \d+", output)
    assert re.search(r"dropped +is_drop, prompt_too_long", output)
    assert re.findall(r"advantage (\S+),", output) == ["+0.50"] * 3 + ["-1.50"]
