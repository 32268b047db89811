"""What all commands share: help, exit statuses, one-line errors and lazy imports."""

import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import ANY, Mock

import pytest

from rollfit import __version__
from rollfit.core.errors import ConfigError
from rollfit.store.writer import Writer
from rollfit.training import BatchOptions
from tests.review.stored import write
from tests.support.servers import ROOT
from tests.training.records import healthy

BATCH = "batch --out b.npz --max-prompt-tokens 8 --max-response-tokens 4"


@pytest.fixture(autouse=True)
def _own_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def test_help_and_version(command):
    assert command("--version") == (0, f"rollfit {__version__}\n")
    for name in ["serve", "doctor", "batch", "export", "report"]:
        assert f"  {name}  " in command("--help")[1]
        status, text = command(name, "-h")
        assert (status, text.splitlines()[0]) == (0, f"Usage: rollfit {name} [OPTIONS]")


@pytest.mark.parametrize(
    ("line", "name", "phrase"),
    [
        ("", "rollfit", "command"),
        ("server", "rollfit", "server"),
        ("--admin-key CANARY serve", "rollfit", "--admin-key"),
        ("doctor --api_key=CANARY", "rollfit doctor", "--api_key"),
        ("doctor --no-tools CANARY", "rollfit doctor", "no flag"),
        ("doctor --timeout", "rollfit doctor", "--timeout"),
        ("export --out --step 3", "rollfit export", "--out"),
        (f"export --step {2**63}", "rollfit export", "64 bits"),
        ("report --sto s.db", "rollfit report", "--sto"),
        ("batch --out b.npz", "rollfit batch", "--max-prompt-tokens"),
        (f"{BATCH} --cut-tasks drop", "rollfit batch", "mask"),
        (f"{BATCH} --ranks 1.5", "rollfit batch", "--ranks"),
    ],
)
def test_a_wrong_command_line_gets_status_2_and_one_line(command, line, name, phrase):
    status, text = command(*line.split())
    assert (status, text.count("\n")) == (2, 1)
    assert text.startswith(f"{name}: ")
    assert text.endswith(f" See `{name} --help`.\n")
    assert phrase in text
    assert "CANARY" not in text


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ("", {}),
        ("--no-logprobs --overflow-reward -1.5", {"logprobs": False, "overflow_reward": -1.5}),
        ("--cut-replies mask --ranks 2 --ranks 3", {"cut_replies": "mask", "ranks": 3}),
    ],
)
def test_the_flags_of_batch_are_its_options(command, monkeypatch, tmp_path, flags, fields):
    Writer(tmp_path / "rollfit.db").close()
    build = Mock(side_effect=ConfigError("Enough."))
    monkeypatch.setattr("rollfit.cli.batch.samples", build)
    assert command(*BATCH.split(), *flags.split())[0] == "rollfit batch: Enough."
    options = BatchOptions(max_prompt_tokens=8, max_response_tokens=4, **fields)
    build.assert_called_once_with(ANY, options, step=None)


def test_the_store_variable_is_one_path(command, monkeypatch):
    monkeypatch.setenv("ROLLFIT_STORE", "my runs/a:b.db")
    assert "no store at my runs/a:b.db." in command("export")[0]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_an_export_to_a_full_standard_output_gets_one_line():
    store = shutil.copyfile(ROOT / "tests/data/store-format-2.db", "s.db")
    line = [sys.executable, "-m", "rollfit", "export", "--store", store]
    with open("/dev/full", "wb") as full:
        done = subprocess.run(line, stdout=full, stderr=subprocess.PIPE, text=True, timeout=120)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "No space left on device" in done.stderr


def test_a_report_escapes_what_its_terminal_cannot_encode(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    store = write(Path("s.db"), healthy(rollout_id="caf\xe9"))
    line = [sys.executable, "-m", "rollfit", "report", "--store", store]
    assert rb"caf\xe9" in subprocess.check_output(line, timeout=120)


def test_an_interrupt_gets_status_130(command, monkeypatch):
    monkeypatch.setattr("rollfit.cli.export.Stores", Mock(side_effect=KeyboardInterrupt))
    assert command("export") == (130, "")


@pytest.mark.parametrize(
    ("line", "unwanted"),
    [
        ("--help", "numpy pydantic httpx msgspec"),
        ("export --help", "numpy pydantic httpx"),
        ("serve --help", "fastapi transformers"),
    ],
)
def test_only_the_chosen_command_pays_for_its_imports(line, unwanted):
    code = "import atexit, sys, rollfit.cli as c\n"
    code += "atexit.register(lambda: print(*sys.modules, file=sys.stderr)); c.main()"
    program = [sys.executable, "-c", code, *line.split()]
    done = subprocess.run(program, cwd=ROOT / "proxy", capture_output=True, text=True, check=True)
    assert set(unwanted.split()).isdisjoint(done.stderr.split())
