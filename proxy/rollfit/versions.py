"""Whether a client and a gateway can work together. Both sides check, with the same words.

They can if their versions agree in the first two numbers, such as 0.3.0 and 0.3.2. Each names its
version in a header of every control request and reply.
"""

from collections.abc import Mapping

from rollfit import __version__

HEADER = "x-rollfit-version"


def conflict(*, client: str = __version__, gateway: str = __version__) -> str | None:
    """The sentence for the user, or None if the two can work together."""
    if client.split(".")[:2] == gateway.split(".")[:2]:
        return None
    return (
        f"The client is rollfit {client:.20} and its gateway is rollfit {gateway:.20}, which "
        "cannot work together: install the same release on both sides."
    )


def conflict_in_reply(status: int, headers: Mapping[str, str]) -> str | None:
    """The same, for a client that has the reply to a control request."""
    if gateway := headers.get(HEADER):
        return conflict(gateway=gateway)
    if status not in (200, 400, 404, 405):  # a proxy may have answered, and says why itself
        return None
    return (
        f"The reply ({status}) names no version, so it is not from rollfit {__version__}: give the "
        "root URL of a gateway of that release, and not vLLM's or an older gateway's."
    )
