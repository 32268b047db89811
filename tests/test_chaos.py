import pytest

from tests.support import chaos


@pytest.mark.slow
def test_a_short_chaos_run_loses_nothing(tmp_path):
    tally = chaos.run(tmp_path, calls=3000, agents=100, seed=0, rounds=2)
    assert tally["calls"] == 3000
    assert tally["answered"] > 2500
    for seen in ("truncated", "aborted", "disconnected", "upstream_error", "connections lost"):
        assert tally[seen], seen
