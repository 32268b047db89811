"""Keep Agent Lightning's dependencies on this machine. Runs before any of them is imported."""

import os
import sys

os.environ.update(LITELLM_LOCAL_MODEL_COST_MAP="True", LITELLM_TELEMETRY="False")
os.environ.update(AGENTOPS_LOGGING_TO_FILE="False", OPENAI_AGENTS_DISABLE_TRACING="1")


def _loopback_only(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.bind", "socket.connect") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", "::1", "localhost"):
        print(f"{event} refused for {host!r}", file=sys.stderr)
        raise OSError(f"this suite stays on loopback, and {host!r} is not")


sys.addaudithook(_loopback_only)
