import pytest

from tests.support import chaos

FAULTS = ["aborted", "disconnected", "upstream_error", "timeout", "connections lost", "let go"]


@pytest.mark.slow
def test_a_short_chaos_run_loses_nothing(tmp_path):
    tally = chaos.run(tmp_path, calls=3000, agents=100, seed=0, rounds=2)
    assert tally["answered"] > 0.8 * tally["calls"] >= 0.8 * 3000
    assert tally["tokens sampled"] > tally["tokens trained"] > tally["tokens sampled"] / 2
    for seen in [*FAULTS, "truncated", "extended", "rollouts discarded"]:
        assert tally[seen], seen
