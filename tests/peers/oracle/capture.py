"""Capture an older official vLLM's counts as tests/data/counts-VERSION.json.

    PYTHONPATH=proxy:. $(scripts/env dev)/bin/python -m tests.peers.oracle.capture 0.20

The argument names an environment, requirements/oracle-0.20.txt. Run it again for every release
after changing the corpus, the tokenizer's markers, or what `tokenize_body` returns for it.
"""

import datetime
import hashlib
import json
import sys
import tempfile
from pathlib import Path

from rollfit.engines.vllm.counting import tokenize_body
from tests.peers.oracle import marked_tokenizer
from tests.peers.oracle.corpus import MIRRORS, SHAPES
from tests.peers.oracle.official import Renderer, trl_templates
from tests.support.servers import ROOT


def templates():
    return trl_templates() | {f"mirror_{name}": text for name, text in MIRRORS.items()}


def fingerprint(version):
    """Changes whenever the questions do, so that old answers cannot pass for new ones."""
    bodies = [tokenize_body(body, "chat", version) for body in SHAPES.values()]
    questions = [SHAPES, templates(), bodies, marked_tokenizer.MARKER.pattern]
    return hashlib.sha256(json.dumps(questions).encode()).hexdigest()[:16]


def ask(server, version, name, template):
    """For each shape, the chat endpoint's count and /tokenize's. None is a refusal."""
    bodies = [{**body, "chat_template": template} for body in SHAPES.values()]
    answers = {"chat": [server.count(body) for body in bodies]}
    if name.startswith("mirror") and version != "0.20.2":  # whose renderer cannot /tokenize
        answers["tokenize"] = [server.tokenize(tokenize_body(b, "chat", version)) for b in bodies]
    return answers


def main(release):
    with (
        tempfile.TemporaryDirectory() as folder,
        Renderer(release, marked_tokenizer.write(Path(folder))) as server,
    ):
        version, day = server.version, datetime.date.today()
        answers = {name: ask(server, version, name, text) for name, text in templates().items()}
    if day != datetime.date.today():
        sys.exit("Some templates print the date, and it changed meanwhile: run this again.")
    head = {"version": version, "date": day.isoformat(), "fingerprint": fingerprint(version)}
    lines = [
        f"{json.dumps(key)}:{json.dumps(value, separators=(',', ':'))}"
        for key, value in (head | answers).items()
    ]
    (ROOT / f"tests/data/counts-{version}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1])
