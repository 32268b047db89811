"""A row's images come from wherever its rollout was read, and only when they are asked for."""

import asyncio
import pickle
import subprocess
import sys

import httpx
import pytest

from rollfit.training import AsyncClient, BatchOptions, Client, GatewayError, samples
from tests.store.test_store import opened
from tests.support.screens import growing, name_of, noise, screenshot, write_rollout

KEY = "the-trainers-own-key"
OPTIONS = BatchOptions(max_prompt_tokens=1000, max_response_tokens=1000, media="keep")
SEEDS = {"a": [1, 2, 3], "b": [1, 4]}
WANTED = {name: [noise(seed) for seed in seeds] for name, seeds in SEEDS.items()}


@pytest.fixture
def urls(serve, tmp_path):
    """Of two gateways, with one rollout each."""
    for name, seeds in SEEDS.items():
        with opened(tmp_path / f"{name}.db") as tables:
            write_rollout(tables, name, growing(list(map(screenshot, seeds))), reward=len(seeds))
    return [serve(store=tmp_path / f"{name}.db", admin_key=KEY).url for name in SEEDS]


def images_of(found):
    return {sample.rollout.rollout_id: sample.row.images for sample in found}


def test_each_row_has_its_images_from_its_own_gateway_even_once_the_client_is_closed(urls):
    async def read_async():
        async with AsyncClient(urls, admin_key=KEY) as client:
            return await client.samples(1, OPTIONS)

    with Client(urls, admin_key=KEY) as client:
        packed, whole = client.samples(1, OPTIONS), client.rollouts(1)
    assert images_of(packed) == WANTED
    assert [rollout.files_at for rollout in whole] == urls
    assert images_of(samples(whole, OPTIONS)) == WANTED
    assert images_of(asyncio.run(read_async())) == WANTED


_IN_ANOTHER_PROCESS = """
import pickle, sys
from rollfit.training import GatewayError
rows, client = pickle.load(sys.stdin.buffer)
try:
    rows[0].images
except GatewayError as error:
    print(error)
pickle.loads(client)
print([len(row.images) for row in rows])
"""


def test_a_pickled_row_has_no_file_and_no_key_and_works_beside_a_client(urls):
    with Client(urls, admin_key=KEY) as client:
        rows = [sample.row for sample in client.samples(1, OPTIONS)]
        sent = pickle.dumps((rows, pickle.dumps(client)))
    assert KEY.encode() not in pickle.dumps(rows)
    assert screenshot(1)[100:200] not in sent
    command = [sys.executable, "-c", _IN_ANOTHER_PROCESS]
    refusal, counts = subprocess.check_output(command, input=sent, timeout=120).splitlines()
    assert b"ROLLFIT_ADMIN_KEY" in refusal
    assert counts == b"[3, 2]"


def test_only_the_admin_gets_a_file_and_no_browser_would_run_it(serve, tmp_path):
    page = b"<html><script>alert(1)</script></html>"
    with opened(tmp_path / "s.db") as tables:
        write_rollout(tables, "r", [[page]])
    admin = serve(store=tmp_path / "s.db")
    route = f"/rollfit/files/{name_of(page)}"
    reply = admin.get(route)
    assert reply.content == page
    assert reply.headers["content-type"] == "application/octet-stream"
    assert reply.headers["x-content-type-options"] == "nosniff"
    assert reply.headers["content-disposition"] == "attachment"
    assert httpx.get(admin.url + route).status_code == 401
    assert admin.get(f"/rollfit/files/{name_of(b'')}").status_code == 404
    assert admin.get("/rollfit/files/not-a-digest").status_code == 400


def test_a_file_that_has_gone_since_the_step_was_read_is_an_error_with_a_remedy(serve, tmp_path):
    with opened(tmp_path / "s.db") as tables:
        write_rollout(tables, "r", [[screenshot(1)]])
        with Client(serve(store=tmp_path / "s.db").url) as client:
            (sample,) = client.samples(1, OPTIONS)
        tables.db.execute("DELETE FROM calls")
    with pytest.raises(GatewayError, match="--max-store-bytes"):
        _ = sample.row.images


def test_a_batch_with_an_image_has_its_rows_and_refuses_plain_positions(urls):
    with Client(urls, admin_key=KEY) as client:
        batch = client.batch(1, OPTIONS)
    rows = zip(batch["rollout_id"], batch.rows, strict=True)
    assert {name: row.images for name, row in rows} == WANTED
    with pytest.raises(KeyError, match="M-RoPE"):
        batch["position_ids"]
