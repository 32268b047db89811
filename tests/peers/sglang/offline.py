"""Fetch what the suite needs, then run it with only loopback: SGLang looks for its own address."""

import sys

from huggingface_hub import snapshot_download

from tests.peers.harnesses.offline import run_offline
from tests.support.servers import MODEL, environment

if __name__ == "__main__":
    environment("dev")
    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    run_offline(sys.argv[1:])
