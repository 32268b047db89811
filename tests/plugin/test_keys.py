"""Where a plug-in's keys and files go, and where they do not."""

import asyncio
import os
import stat
import subprocess
from pathlib import Path

import pytest

from rollfit.core.errors import ConfigError, ConflictError
from rollfit.training import Client, keys
from rollfit.training.launching import job_folder, node_folder
from rollfit.training.plugin import Job, Player, PluginOptions, check_servers, connect
from tests.support.processes import of_own_threads
from tests.support.servers import MODEL, fake_vllm, fetch, free_port

EXPORTED = {"ROLLFIT_ADMIN_KEY": "canary-admin", "ROLLFIT_UPSTREAM_KEY": "canary-upstream"}


def options(play="operator:add", **others):
    return PluginOptions.load({"play": play, "failure_reward": 0, **others})


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(scope="module")
def job():
    with fake_vllm() as server:
        upstreams = (server.url,)
        yield Job(run="a/b", model=MODEL, upstreams=upstreams, prompt_width=64, response_width=64)


@pytest.fixture(autouse=True)
def own_surroundings(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "_hidden", {})
    for name in ("work", "tmp"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))


def export(monkeypatch):
    for name, key in EXPORTED.items():
        monkeypatch.setenv(name, key)


def test_no_tool_inherits_an_exported_key_and_the_gateway_has_it_by_a_pipe(job, monkeypatch):
    seen = []

    def agent(base_url, task):
        seen.append(subprocess.check_output(["env"], text=True))
        return 1.0

    async def play_once(client):
        player = Player(client, given, job)
        await player.play({}, group_id="g", step=0)
        await player.aclose()

    export(monkeypatch)
    given = options(agent, retries=0)
    with connect(given, job) as client:
        export(monkeypatch)  # as in a Ray worker, which only makes a player
        asyncio.run(play_once(client))
        assert "PATH=" in seen[0]
        assert "canary" not in seen[0]

        (store,) = client.stores.values()
        children = [Path("/proc", pid) for pid in _children()]
        (gateway,) = [each for each in children if str(store) in (each / "cmdline").read_text()]
        assert "canary" not in (gateway / "cmdline").read_text() + (gateway / "environ").read_text()
        fetch(f"{client.urls[0]}/rollfit/status", headers={"x-api-key": "canary-admin"})
        check_servers(client, given, job)
        sent = fetch(f"{job.upstreams[0]}/fake/state")["requests"][-1]["headers"]
        assert sent["authorization"] == "Bearer canary-upstream"

        # The trainer's own code still has the key.
        with connect(options(gateways=client.urls[0]), job) as second, Client(client.urls) as own:
            assert second.status().keys() == own.status().keys()


def _children():
    return " ".join(of_own_threads("children")).split()


def test_with_no_option_the_files_are_private_and_no_other_key_is_sent(
    job, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("OPENAI_API_KEY", "canary-openai")
    with connect(options(), job) as client:
        check_servers(client, options(), job)
        assert "canary-openai" not in str(fetch(f"{job.upstreams[0]}/fake/state"))
        fetch(f"{job.upstreams[0]}/fake/script", [{"status": 401, "body": {"error": "No."}}])
        with pytest.raises(ConfigError, match="ROLLFIT_UPSTREAM_KEY"):
            check_servers(client, options(), job)

        with (
            Client(client.urls, run="second", admin_key=client.admin_key) as second,
            pytest.raises(ConflictError, match="in use by run 'a/b'"),
        ):
            second.set_upstreams(f"http://127.0.0.1:{free_port()}")

        (store,) = client.stores.values()
        assert f"rollfit view --store {store}" in capsys.readouterr().err
        assert store.parents[1] == tmp_path / "tmp" / f"rollfit-{os.getuid()}"
        assert [mode(folder) for folder in store.parents[:2]] == [0o700, 0o700]
        assert store.with_suffix(".log").exists()
        assert {mode(file) for file in store.parent.iterdir()} == {0o600}
    assert not list((tmp_path / "work").iterdir())


def test_two_projects_with_one_run_name_have_two_folders(tmp_path, monkeypatch):
    first = job_folder("trainer_output")
    assert job_folder("trainer_output") == first
    monkeypatch.chdir(tmp_path)
    assert job_folder("trainer_output") != first


def test_a_default_folder_that_is_a_link_is_refused(tmp_path):
    (tmp_path / "tmp" / f"rollfit-{os.getuid()}").symlink_to(tmp_path / "work")
    with pytest.raises(ConfigError, match="store_dir"):
        node_folder()
