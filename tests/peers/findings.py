"""Run `rollfit check`, and read what it and the start of a job print."""

import subprocess
import sys


def check(trainer, *arguments):
    """Its exit status, output and errors. It must have imported nothing that takes long."""
    command = [sys.executable, "-X", "importtime", "-m", "rollfit", "check", trainer, *arguments]
    ended = subprocess.run(command, capture_output=True, text=True)
    lines = ended.stderr.splitlines()
    imported = {line.split()[-1] for line in lines if line.startswith("import time:")}
    assert "omegaconf" in imported
    assert imported.isdisjoint({"torch", "transformers", "ray"})
    errors = "\n".join(line for line in lines if not line.startswith("import time:"))
    return ended.returncode, ended.stdout, errors


def kinds(printed):
    """The heading that each setting stands under."""
    found = {}
    for line in printed.splitlines():
        if not line.startswith(" "):
            heading = line.rstrip(":")
        elif not line.startswith("   "):
            found[line.strip()] = heading
    return found
