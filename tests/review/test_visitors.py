"""The viewer shows a private store to its own user alone."""

import asyncio
import os
import socket

import httpx
import pytest

from rollfit.review.reading.detokenizing import Detokenizers
from rollfit.review.reading.stores import Stores
from rollfit.review.viewer import app, visitors
from tests.review.stored import write
from tests.training.records import healthy


@pytest.mark.parametrize(("is_own", "status"), [(True, 200), (False, 403)])
def test_a_connection_is_judged_by_its_owner(tmp_path, monkeypatch, is_own, status):
    store = write(tmp_path / "store.db", healthy(rollout_id="secret"))
    if not is_own:  # the viewer is then another user's than this test's socket
        other = os.getuid() + 1
        monkeypatch.setattr(os, "getuid", lambda: other)
        monkeypatch.setattr(visitors, "_ROOT", other)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as visitor,
        Stores([store]) as stores,
    ):
        site = httpx.ASGITransport(
            app.create_app(stores, Detokenizers()), client=visitor.getsockname()
        )
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/step"
        page = asyncio.run(httpx.AsyncClient(transport=site).get(url))
    assert page.status_code == status
    assert ("secret" in page.text) == is_own
