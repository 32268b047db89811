import asyncio
import pickle

import pytest

from rollfit.training.plugin import Job, Player, connect
from tests.plugin.playing import options
from tests.support import servers
from tests.support.servers import MODEL


@pytest.fixture(scope="session")
def upstream():
    with servers.fake_vllm("--max-model-len", 256) as server:
        yield server.url


@pytest.fixture(scope="session")
def job(upstream):
    caps = {"max_prompt_tokens": 128, "max_response_tokens": 8}
    widths = {"prompt_width": 128, "response_width": 128}
    return Job(run="a/job", model=MODEL, upstreams=(upstream,), **caps, **widths)


@pytest.fixture(scope="session")
def client(job, tmp_path_factory):
    given = options(store_dir=tmp_path_factory.mktemp("stores"), serve={"truncate": "history"})
    with connect(given, job) as client:
        yield client


@pytest.fixture
def play(client, job):
    """Plays one group, and gives what was played and its samples."""

    async def group(tasks, given, step):
        player = Player(pickle.loads(pickle.dumps(client)), given, job)
        plays = [player.play(task, group_id="g", step=step, sampling={}) for task in tasks]
        played = await asyncio.gather(*plays)
        try:
            return played, await player.samples(played)
        finally:
            await player.aclose()

    return lambda tasks, step=0, **given: asyncio.run(group(tasks, options(**given), step))
