"""Run the code on a page of the docs."""

import re

from tests.support.servers import ROOT


def blocks(page, language="python"):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.M | re.S)


def run_block(page, index=0, **names):
    """`names` are what the page leaves to its reader. Returns all the names afterwards."""
    names["__name__"] = "__main__"
    exec(compile(blocks(page)[index], f"docs/{page}", "exec"), names)
    return names
