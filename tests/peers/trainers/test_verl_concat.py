import pytest
from verl import DataProto

from rollfit.training import BatchOptions, Client, ConflictError
from rollfit.training.verl import concat, to_data_proto
from tests.peers.trainers.agent import play
from tests.training.pages import run_block

FASTER, SLOWER = 73.94637298583984, 73.94638061523438


@pytest.fixture(scope="module")
def workers(gateway_url):
    """Makes one DataProto for each `meta_info`."""
    with Client(gateway_url) as client:
        client.finish("concat", play(client.base_url("concat"), "one turn"), step=9)
        batch = client.batch(9, BatchOptions(max_prompt_tokens=128, max_response_tokens=8))
    return lambda *infos: [to_data_proto(batch, info) for info in infos]


def test_timings_that_stop_verls_concat_are_merged(workers):
    def info(seconds):
        timing = {"generate": seconds, "tools/min": seconds, "tools/max": seconds}
        return {"temperature": 1.0, "timing": timing}

    parts = workers(info(FASTER), info(SLOWER))
    with pytest.raises(AssertionError, match="Conflicting values for meta_info key 'timing'"):
        DataProto.concat(parts)
    whole = run_block("verl.md", 1, parts=parts)["whole"]
    assert whole.non_tensor_batch["rollout_id"].tolist() == ["concat", "concat"]
    assert whole.meta_info == {
        "temperature": 1.0,
        "timing": {
            "generate": (FASTER + SLOWER) / 2,
            "generate/min": FASTER,
            "generate/max": SLOWER,
            "tools/min": FASTER,
            "tools/max": SLOWER,
        },
    }
    assert parts[0].meta_info == info(FASTER)


def test_other_shapes_of_per_worker_values_are_merged_too(workers):
    first = {"timing": 1.0, "global_token_num": [5], "metrics": {"loss": 1}}
    second = {"timing": 3, "global_token_num": [7], "metrics": {"loss": 2}}
    assert concat(workers(first, second, {**second, "timing": None})).meta_info == {
        "timing": 2.0,
        "global_token_num": [5, 7, 7],
        "metrics": {"loss": [1, 2, 2]},
    }


@pytest.mark.parametrize("key", ["temperature", "timing"])
def test_a_real_conflict_still_raises(workers, key):
    values = {"temperature": (1.0, 0.7), "timing": ("wall", "cpu")}[key]
    with pytest.raises(ConflictError, match=key):
        concat(workers(*({key: value} for value in values)))


def test_it_can_stand_in_for_verls_own(workers, monkeypatch):
    monkeypatch.setattr(DataProto, "concat", staticmethod(concat))
    whole = DataProto.concat(workers({"timing": {"gen": 1.0}}, {"timing": {"gen": 2.0}}))
    assert whole.meta_info["timing"]["gen"] == 1.5
