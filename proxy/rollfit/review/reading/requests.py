"""A stored request as the chat that the gateway fitted, whichever API its agent spoke."""

from rollfit.apis import APIS
from rollfit.core.errors import HttpError
from rollfit.core.record import Call
from rollfit.core.wire import Json
from rollfit.engines import ENGINES
from rollfit.fitting.folding import with_system_folded
from rollfit.store.browser import Browser

_BY_NAME = {api.name: api for api in APIS.values()}
_ENGINE_FIELDS = {name for engine in ENGINES for name in engine.own_fields}


def request_of(browser: Browser, call: Call) -> Json | None:
    """In OpenAI's words, and before any cut, so a `Cut` has the positions of these messages.

    None unless the gateway ran with --store-text. One that could not be translated is as it came.
    """
    document: Json | None = browser.request(call)
    if document is None:
        return None
    try:
        body = _BY_NAME[call.api].read(document, _ENGINE_FIELDS).body
    except HttpError:
        return document
    if "system_folded" in call.notes:
        return with_system_folded(body) or body
    return body
