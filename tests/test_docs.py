"""The manual points only at what exists: pages, headings, flags and messages."""

import ast
import functools
import importlib
import re

import click
import pytest

from tests.support.servers import ROOT

PATTERNS = ["*.md", "docs/*.md", "benchmarks/*.md", "examples/**/*.md", "tests/**/README.md"]
PAGES = [page for pattern in PATTERNS for page in sorted(ROOT.glob(pattern))]
GUIDES = ["README.md", "docs/quickstart.md", "docs/troubleshooting.md", "docs/choosing.md"]
# The guides name these flags of vLLM and of scripts/test.
OTHERS_FLAGS = {"--dtype", "--enforce-eager", "--enable-auto-tool-choice", "--tool-call-parser"}
OTHERS_FLAGS |= {"--no-enable-chunked-prefill"}
OTHERS_FLAGS |= {"--quick"}
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.M | re.S)


def links(page):
    """The relative ones, as a path and an anchor."""
    for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@functools.cache
def flags_by_command():
    found = {}
    for file in ROOT.glob("proxy/rollfit/cli/*.py"):
        command = getattr(importlib.import_module(f"rollfit.cli.{file.stem}"), file.stem, None)
        if isinstance(command, click.Command):
            found[file.stem] = {flag for param in command.params for flag in param.opts}
    return found


def messages():
    """Every text in the package, with {} for each value that is filled in."""
    for file in ROOT.glob("proxy/rollfit/**/*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.JoinedStr):
                parts = [it.value if isinstance(it, ast.Constant) else "{}" for it in node.values]
                yield "".join(parts)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value


@each_page
def test_links_lead_somewhere(page):
    broken = [
        f"{path.name}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    linked = {path for path, _ in links(ROOT / "README.md")}
    assert not set(ROOT.glob("docs/*.md")) - linked


@each_page
def test_commands_are_given_their_own_flags(page):
    text = page.read_text().replace("\\\n", "")
    for name, rest in re.findall(r"(?:^|[`$] ?|^    )rollfit ([a-z]+)( -[^`\n#|]*)", text, re.M):
        assert not set(FLAG.findall(rest)) - flags_by_command()[name], name


@pytest.mark.parametrize("guide", GUIDES)
def test_the_guides_name_only_flags_that_exist(guide):
    known = OTHERS_FLAGS.union(*flags_by_command().values())
    assert not set(FLAG.findall((ROOT / guide).read_text())) - known


def test_troubleshooting_quotes_real_messages():
    quotes = re.findall(r'"([^"\n]+)"', prose(ROOT / "docs/troubleshooting.md"))
    source = "\n".join(messages())
    assert len(quotes) > 5
    assert not [quote for quote in quotes if re.sub(r"\d+", "{}", quote) not in source]
