"""Install what the suite needs, then run a command in a network namespace with only loopback."""

import sys

from tests.peers.harnesses.offline import run_offline
from tests.support import hub, servers, tiny_vision

if __name__ == "__main__":
    servers.environment(servers.VLLM_RELEASES["0.24"])
    if "not variant" not in sys.argv:
        servers.environment("sglang")
    hub.download(*hub.TOKENIZER)  # the tiny model's
    tiny_vision.weights()
    run_offline(sys.argv[1:])
