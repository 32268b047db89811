"""Questions about a chat template's syntax tree, from which engines guess what it wants."""

from collections.abc import Collection

from jinja2 import nodes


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
