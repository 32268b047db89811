"""What every engine must find out about a model's chat template before it can count."""

import fnmatch
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from jinja2 import nodes

from rollfit.core.errors import UncountableError
from rollfit.prompts.pretrained import file_names, model_file


@contextmanager
def loading(tokenizer: str) -> Iterator[None]:
    """Whatever goes wrong with these files becomes an UncountableError."""
    try:
        yield
    except UncountableError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        raise UncountableError(f"the tokenizer {tokenizer} does not work: {cause}") from error


def renders_with_jinja(name: str, exceptions: tuple[str, ...]) -> bool:
    """False if the engine builds the prompts in Python, as for the architectures `exceptions`."""
    file = model_file(name, "config.json")  # a tokenizer may be saved without its model
    config = json.loads(file.read_bytes()) if file else {}
    for architecture in config.get("architectures") or ():
        if str(architecture).startswith(exceptions):
            return False
    # Listing a hub repository is one more request, so it is made only for Mistral's families.
    if Path(name).is_dir() or "tral" in str(config.get("model_type", "mistral")):
        return not _is_mistral_format(file_names(name))
    return True


def _is_mistral_format(files: list[str]) -> bool:
    own_tokenizer = "tekken.json" in files or fnmatch.filter(files, "tokenizer.model.v*")
    own_weights = fnmatch.filter(files, "consolidated*.safetensors")
    return bool(own_tokenizer and own_weights)


# Questions about a template's syntax tree, from which engines guess what it wants


def source_of(node: nodes.Node | None) -> nodes.Node | None:
    """What is left of an expression without its filters, tests and slices."""
    while isinstance(node, nodes.Filter | nodes.Test) or (
        isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
    ):
        node = node.node
    return node


def name_of(node: nodes.Node | None) -> str | None:
    """`a` or `a.b`, if the expression is no more than that."""
    match node:
        case nodes.Name():
            return node.name
        case nodes.NSRef():
            return f"{node.name}.{node.attr}"
        case nodes.Getattr() if owner := name_of(node.node):
            return f"{owner}.{node.attr}"
    return None


def is_content(node: nodes.Node, messages: Collection[str]) -> bool:
    """Whether it is the content of one of these variables."""
    match source_of(node):
        case nodes.Getattr(node=owner, attr="content"):
            return name_of(owner) in messages
        case nodes.Getitem(node=owner, arg=nodes.Const(value="content")):
            return name_of(owner) in messages
    return False
