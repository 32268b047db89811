"""Whether vLLM gives a template each message's content as a string or as a list of parts.

vLLM guesses from the template's syntax tree: parts, if some loop runs over a message's content.
The aim is to make the same guess, including where the guess is wrong.
"""

from collections.abc import Iterator

from jinja2 import nodes

from rollfit.engines.syntax import is_content, name_of, source_of
from rollfit.engines.vllm.rules import Rules


def takes_parts(tree: nodes.Template, rules: Rules) -> bool:
    histories = _names_of_history(tree, rules)
    loops = list(tree.find_all(nodes.For))
    targets = [loop.target for loop in loops if name_of(source_of(loop.iter)) in histories]
    messages = {target.name for target in targets if isinstance(target, nodes.Name)}
    if not rules.sees_namespaces:
        assignments = tree.find_all(nodes.Assign)
        targets += [a.target for a in assignments if name_of(source_of(a.node)) in histories]
    # vLLM's search fails, and settles for strings, if messages go to anything but a plain name.
    if not all(isinstance(target, nodes.Name) for target in targets):
        return False
    content_names = _names_of_content(tree, messages, rules)
    for loop in loops:
        by_name = isinstance(loop.iter, nodes.Name) and loop.iter.name in content_names[id(loop)]
        if by_name or is_content(loop.iter, messages):
            return isinstance(loop.target, nodes.Name)
    return False


def _names_of_history(tree: nodes.Template, rules: Rules) -> set[str]:
    """`messages`, and every name that is assigned from it."""
    assignments = list(_assignments(tree, rules))
    names = {"messages"}
    while (
        new := {name for name, value in assignments if name_of(source_of(value)) in names} - names
    ):
        names |= new
    return names


def _assignments(tree: nodes.Template, rules: Rules) -> Iterator[tuple[str, nodes.Node]]:
    for assignment in tree.find_all(nodes.Assign):
        name, value = name_of(assignment.target), assignment.node
        if name and ("." not in name or rules.sees_namespaces):
            yield name, value
        creates_namespace = isinstance(value, nodes.Call) and name_of(value.node) == "namespace"
        if isinstance(value, nodes.Call) and creates_namespace and rules.sees_namespaces:
            yield from ((f"{name}.{keyword.key}", keyword.value) for keyword in value.kwargs)


def _names_of_content(
    tree: nodes.Template, messages: set[str], rules: Rules
) -> dict[int, set[str]]:
    """For each loop, the plain variables that are taken to hold a message's content."""
    everywhere = {"content"} if rules.sees_content_variable else set()
    names = {id(loop): everywhere for loop in tree.find_all(nodes.For)}
    if not rules.sees_macro_parameters:
        return names
    calls = list(tree.find_all(nodes.Call))
    for macro in tree.find_all(nodes.Macro):
        parameters = [parameter.name for parameter in macro.args]
        bound: list[tuple[str, nodes.Node]] = []
        for call in calls:
            if name_of(call.node) == macro.name:
                bound += zip(parameters, call.args, strict=False)
                bound += [(keyword.key, keyword.value) for keyword in call.kwargs]
        given = {name for name, value in bound if is_content(value, messages)}
        names |= {id(loop): given for loop in macro.find_all(nodes.For)}
    return names
