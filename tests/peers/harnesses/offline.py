"""Install what the suite needs, then run a command in a network namespace with only loopback."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.peers import programs
from tests.support import hub
from tests.support.servers import environment


def main(command):
    with ThreadPoolExecutor() as pool:
        list(pool.map(environment, ["harnesses-node", "harnesses-python"]))
    hub.download(*hub.TOKENIZER)
    run_offline(command)


def run_offline(command):
    """In place of this process. Other suites use it too."""
    ip = programs.installed("ip", "iproute2")
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    inside = ["sh", "-c", '"$0" link set lo up && exec "$@"', ip, *command]
    env = {**os.environ, "HF_HUB_OFFLINE": "1"}
    os.execvpe("unshare", ["unshare", *as_root, "--net", *inside], env)


if __name__ == "__main__":
    main(sys.argv[1:])
