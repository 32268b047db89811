"""Who may read the viewer. It has no key, so it looks at where each request comes from.

Other sites in the user's browser are known by the headers that the browser adds. Other users of the
machine are kept out as the store's mode keeps them out of the file: Linux lists the owner of every
socket. `ssh -L` connects as the user who has logged in. A visitor who is not listed, as on another
system, is let in.
"""

import os
from contextlib import suppress
from pathlib import Path

from starlette.requests import Request

_TABLES = ("/proc/net/tcp", "/proc/net/tcp6")
_ROOT = 0  # who can read the store anyway, and forwards ports for containers


def refusal(request: Request) -> str | None:
    """Why the request is refused, if it is."""
    if _is_from_another_site(request):
        return "Other sites may only link to this page."
    _, own_port = request.scope["server"]  # the socket's, whatever the Host header says
    visitor = request.client  # None if it has left, and so cannot be looked up
    if visitor is None or is_another_user(visitor.port, own_port or 80):
        return "This viewer is another user's. Connect as the user who has started it."
    return None


def _is_from_another_site(request: Request) -> bool:
    """Whether another site's page made the request, other than by a link that the user followed.

    That page could not read the answer, but could tell from its timing whether an id exists.
    """
    own_origin = f"http://{request.headers.get('host')}"
    if request.headers.get("origin", own_origin) != own_origin:
        return True
    is_own = request.headers.get("sec-fetch-site", "none") in ("same-origin", "none")
    return not is_own and request.headers.get("sec-fetch-dest") != "document"


def is_another_user(visitors_port: int, own_port: int) -> bool:
    """Whether the visitor's end of a connection over loopback is another user's."""
    ends = (f"{visitors_port:04X}", f"{own_port:04X}")
    for table in _TABLES:
        with suppress(OSError), Path(table).open() as rows:
            for row in rows:
                _, local, remote, _, _, _, _, owner, *_ = row.split()
                if (local[-4:], remote[-4:]) == ends and int(owner) not in (os.getuid(), _ROOT):
                    return True
    return False
