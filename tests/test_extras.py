"""Each trainer's extra installs what its suite runs."""

import re
import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.peers.programs import uv
from tests.support.servers import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
SUITES = {"agl-0": "agl0", "agl-1": "agl1", "trl": "trainers", "verl": "verl"}
# Newer releases of these have each broken 0.3.0, or are tied to its verl.
FRAGILE = ["litellm", "opentelemetry-sdk", "verl", "transformers", "peft", "pyarrow"]


def versions(text):
    pins = re.findall(r"^([\w.-]+)==(\S+)", text, re.M)
    return {canonicalize_name(name): Version(version) for name, version in pins}


def pinned(suite):
    return versions((ROOT / f"requirements/{suite}.txt").read_text())


@pytest.mark.parametrize(("extra", "suite"), SUITES.items())
def test_the_suite_runs_versions_that_the_extra_allows(extra, suite):
    pins = pinned(suite)
    for line in PROJECT["dependencies"] + PROJECT["optional-dependencies"][extra]:
        requirement = Requirement(line)
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier, line


@pytest.mark.parametrize("extra", ["agl-0", "agl-1"])
def test_agent_lightnings_suites_need_no_version_that_the_extra_lacks(extra):
    source = (ROOT / f"requirements/{SUITES[extra]}.in").read_text()
    assert f"-e .[{extra}]" in source.splitlines()
    assert not re.search(r"[<>=]", source)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extra", "python", "suite", "packages"),
    [
        ("agl-0", "3.11", "agl0", FRAGILE),
        ("agentlightning", "3.11", "agl0", ["litellm", "opentelemetry-sdk"]),
        ("agentlightning", "3.12", "agl1", []),
    ],
)
def test_a_fresh_install_gets_the_release_series_of_the_suite(extra, python, suite, packages):
    command = [uv(), "pip", "compile", "-q", "pyproject.toml", "--extra", extra]
    command += ["--python-version", python]
    fresh = versions(subprocess.check_output(command, text=True, cwd=ROOT))
    pins = pinned(suite)
    for name in ["agentlightning", *packages]:
        assert fresh[name].release[:2] == pins[name].release[:2], name
