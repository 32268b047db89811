"""The code blocks of docs/agent-lightning.md, which both Agent Lightning suites run."""

import re
import shlex
import string
import sys

from tests.support import servers


class Manual:
    """`ports` maps the page's ports to free ones; `variables` fill in its shell variables."""

    def __init__(self, ports, **variables):
        self.ports = {documented: servers.free_port() for documented in ports}
        self._variables = variables

    def url(self, port):
        return f"http://127.0.0.1:{self.ports[port]}"

    def block(self, holding):
        page = (servers.ROOT / "docs/agent-lightning.md").read_text()
        blocks = re.findall(r"^```\w+\n(.*?)^```", page, re.M | re.S)
        (block,) = [block for block in blocks if holding in block]
        return re.sub(r"\d+", lambda number: str(self.ports.get(int(number[0]), number[0])), block)

    def command(self, holding):
        line = string.Template(self.block(holding)).substitute(self._variables)
        return shlex.split(line.replace("\\\n", ""))

    def rollfit(self, holding, store, *more):
        program, command, flag, upstream, *flags = self.command(holding)
        assert (program, command, flag) == ("rollfit", "serve", "--upstream")
        port = self.ports[8100]
        server = servers.rollfit(upstream, store, *flags, *more, port=port, ready="/health")
        server.command[0] = sys.executable  # what the page's extra installs
        return server
