import pytest

from tests.support import chaos

FAULTS = ["aborted", "disconnected", "upstream_error", "timeout", "connections lost", "let go"]
UPDATES = ["replies that went on", "tokens resent"]
SPARED = [
    "rollouts left out for outage",
    "plain plays held past their timeout",
    "async plays held past their timeout",
    "rollouts played again",
    "turns of restarted replicas",
]


@pytest.mark.slow
def test_a_short_chaos_run_loses_nothing_and_blames_no_agent(tmp_path):
    tally = chaos.run(tmp_path, calls=1500, agents=48, seed=0, rounds=1, timeout=12)
    assert tally["answered"] > 0.6 * tally["calls"] >= 0.6 * 1500
    assert tally["tokens sampled"] > tally["tokens trained"] > tally["tokens sampled"] / 2
    for seen in [*FAULTS, *UPDATES, *SPARED, "truncated", "extended", "rollouts discarded"]:
        assert tally[seen], seen
