import os
from unittest.mock import Mock

import pytest

from rollfit import admin_key
from rollfit.cli import main
from rollfit.settings import Settings, flag
from rollfit.store.writer import Writer
from rollfit.training.launching import node_folder
from tests.support.servers import ROOT, free_port


def refusal(capsys, *flags):
    with pytest.raises(SystemExit) as stop:
        main(["serve", "--port", str(free_port()), *map(str, flags)])
    line = stop.value.code if isinstance(stop.value.code, str) else capsys.readouterr().err.strip()
    assert stop.value.code
    assert "\n" not in line
    assert "CANARY" not in line
    return line


@pytest.fixture(autouse=True)
def _own_folder_and_environment(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("ROLLFIT_")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("--admin_key=CANARY", "--help"),
        ("--admin_key CANARY", "--help"),
        ("--store-text CANARY", "belongs to no flag"),
        ("--store-text=CANARY", "--store-text"),
        ("--api-key --admin-key CANARY", "'--api-key' requires an argument"),
        ("--truncate --admin-key=CANARY", "'--truncate' requires an argument"),
        ("--truncate middle", "history"),
        ("--max-prompt-tokens 0", "--max-prompt-tokens should be greater than or equal to 1"),
        ("--max-model-len 4k", "--max-model-len should be a valid integer"),
        ("--max-drop-rate 50", "less than or equal to 1"),
        ("--max-drop-rate nan", "--max-drop-rate"),
        ("--max-model-len 256 --min-response-tokens 256", "Lower it"),
        ("--upstream ftp://127.0.0.1", "such as http://"),
        ("--upstream http://me:CANARY@127.0.0.1", "--upstream-key"),
        ("--admin-key CANARY --api-key CANARY", "a key of its own"),
        ("--store missing/s.db", "a folder that exists and is writable"),
        ("--store .", "it is a folder"),
        ("--chat-template missing.jinja", "Give --chat-template"),
        ("--chat-template-kwargs {no", "JSON object"),
        ("--trainer agl-0 --on-overflow error", "at placeholder"),
        ("--trainer agl-1 --max-model-len 4096", "Set --max-prompt-tokens"),
    ],
)
def test_start_up_stops_with_one_line_that_names_the_remedy(capsys, flags, remedy):
    assert remedy in refusal(capsys, *flags.split())


def test_a_store_in_use_or_of_another_kind_is_refused(capsys, tmp_path):
    writer = Writer(tmp_path / "s.db")
    assert "its own --store" in refusal(capsys, "--store", "s.db")
    writer.close()
    (tmp_path / "notes.txt").write_text("Not a database. " * 99)
    assert "not a database" in refusal(capsys, "--store", "notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "Not a database. " * 99


def test_the_environment_sets_what_flags_do_not(monkeypatch, capsys):
    environment = {
        "UPSTREAM": "http://127.0.0.1:1/v1, 127.0.0.1:2",
        "PORT": "tcp://127.0.0.1:80",
        "MAX_MODEL_LEN": "512",
        "TRUNCATE": "off",
        "ADMIN_KEY": "secret\n",
        "API_KEY": "",
    }
    for name, value in environment.items():
        monkeypatch.setenv(f"ROLLFIT_{name}", value)
    settings = Settings.load(truncate="history")
    assert settings.upstream == ["http://127.0.0.1:1", "http://127.0.0.1:2"]
    assert (settings.port, settings.max_model_len, settings.truncate) == (8100, 512, "history")
    assert (settings.admin_key.get_secret_value(), settings.api_key) == ("secret", None)
    monkeypatch.setenv("ROLLFIT_MAX_MODEL_LEN", "big")
    assert "ROLLFIT_MAX_MODEL_LEN should be" in refusal(capsys)


def test_a_line_end_is_no_part_of_a_variable(monkeypatch, tmp_path):
    values = {"STORE": "s.db", "TRUNCATE": "off", "TOKEN_IN": "1", "HOST": "localhost"}
    for name, value in (values | {"API_KEY": "", "MAX_MODEL_LEN": ""}).items():
        monkeypatch.setenv(f"ROLLFIT_{name}", f"{value}\r")
    assert Settings.load() == Settings.load(
        store="s.db", truncate="off", token_in=True, host="localhost", api_key=None
    )
    monkeypatch.setenv("XDG_STATE_HOME", f"{tmp_path}\r\n")
    monkeypatch.setenv("TMPDIR", f"{tmp_path}\r")
    assert admin_key.file(1).parent.parent == node_folder().parent == tmp_path
    with pytest.raises(SystemExit, match=r"s\.db\. "):
        main(["report"])


def test_a_flag_wins_over_its_variable_only_if_it_is_given(monkeypatch):
    served = []
    monkeypatch.setattr("rollfit.cli.serve.logging", Mock())  # the root logger is pytest's
    monkeypatch.setattr("rollfit.server.process.serve", served.append)
    for name, value in {"STORE_TEXT": "1", "TRUNCATE": "off", "UPSTREAM": "127.0.0.1:1"}.items():
        monkeypatch.setenv(f"ROLLFIT_{name}", value)
    for flags in ["", "--truncate all --upstream 127.0.0.1:2 --upstream=127.0.0.1:3"]:
        with pytest.raises(SystemExit) as stop:
            main(["serve", *flags.split()])
        assert stop.value.code == 0
    assert [(each.store_text, each.truncate, each.upstream) for each in served] == [
        (True, "off", ["http://127.0.0.1:1"]),
        (True, "all", ["http://127.0.0.1:2", "http://127.0.0.1:3"]),
    ]


def test_every_flag_is_documented():
    page = (ROOT / "docs/reference.md").read_text()
    assert [name for name in Settings.model_fields if f"`{flag(name)}" not in page] == []
