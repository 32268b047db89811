"""Fetch what the suite needs, then run it with only loopback: SGLang looks for its own address."""

import sys

from tests.peers.harnesses.offline import run_offline
from tests.support import hub
from tests.support.servers import environment

if __name__ == "__main__":
    environment("dev")
    environment("vision")
    hub.download(*hub.ALL_BUT_WEIGHTS, "model.safetensors")
    run_offline(sys.argv[1:])
