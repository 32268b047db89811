"""verl's own code, from a DataProto to the gradient, on rollouts that real vLLM generated."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaModel
from verl.trainer.config import AlgoConfig
from verl.trainer.ppo.ray_trainer import compute_advantage
from verl.utils import tensordict_utils
from verl.workers.config import ActorConfig, CriticConfig
from verl.workers.engine.utils import prepare_micro_batches
from verl.workers.utils.losses import ppo_loss, value_loss
from verl.workers.utils.padding import left_right_2_no_padding, no_padding_2_padding

from rollfit.training import BatchOptions, Client, build_batch
from rollfit.training.verl import to_data_proto
from tests.peers.trainers.agent import play
from tests.support.servers import MODEL
from tests.training.pages import run_block

STEP = 7
WIDTHS = {"max_prompt_tokens": 128, "max_response_tokens": 128}
GROUPS = {
    "plain": ["one turn", "one turn", "one turn", "overflow"],
    "mixed": ["overflow", "overflow", "two turns", "truncated"],
}
MODES = [
    "token-mean",
    "token-sum",
    "seq-mean-token-sum",
    "seq-mean-token-mean",
    "seq-mean-token-sum-norm",
]
FIXED = {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": 2}
SINGLE = {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": 1}
DYNAMIC = {"use_dynamic_bsz": True, "max_token_len_per_gpu": 256}


@pytest.fixture(scope="module")
def rollouts(gateway_url):
    with Client(gateway_url) as client:
        for group, fates in GROUPS.items():
            for index, fate in enumerate(fates):
                name = f"{group}/{index}"
                client.finish(name, play(client.base_url(name), fate), group_id=group, step=STEP)
        return client.rollouts(STEP)


@pytest.fixture
def data(gateway_url, rollouts):
    """As the page builds it, for two ranks and micro-batches of two."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    names = {"gateway_url": gateway_url, "step": STEP, "tokenizer": tokenizer, "metrics": {}}
    page = run_block("verl.md", **names)
    assert page["metrics"]["rollfit/rows_minimal"] == 3
    assert page["metrics"]["rollfit/prefix_breaks"] == 1
    return page["data"]


@pytest.fixture
def network():
    """Small, since the losses need only some output for each token that has a gradient."""
    torch.manual_seed(0)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    return LlamaModel(LlamaConfig(vocab_size=49152, num_hidden_layers=1, **shape))


def with_advantages(data, estimator):
    data.batch["old_log_probs"] = data.batch["rollout_log_probs"].clone()
    data.batch["values"] = torch.rand_like(data.batch["old_log_probs"])
    if estimator == "rollfit":
        return data
    return compute_advantage(data, estimator, config=AlgoConfig())


def micro_batches(data, ranks, batching, *, global_counts, **split):
    """What verl's engine does on each rank."""
    tokens = data.batch["response_mask"].sum().item()
    counts = {"dp_size": ranks, "batch_num_tokens": tokens, "global_batch_size": len(data)}
    if not global_counts:
        counts = {"dp_size": 1, "batch_num_tokens": None, "global_batch_size": None}
    for share in data.chunk(ranks):
        share = left_right_2_no_padding(share.to_tensordict())
        tensordict_utils.assign_non_tensor(share, **batching, **counts)
        yield from prepare_micro_batches(share, **split)[0]


def forward(network, micro):
    """With padding removed, which is where an empty micro-batch crashes."""
    hidden = network(input_ids=micro["input_ids"].values()[None]).last_hidden_state[0]
    return {"log_probs": -hidden[:, 0].abs(), "values": hidden[:, 1]}


def losses(network, micro, mode):
    output = forward(network, micro)
    shared = {"strategy": "fsdp", "use_dynamic_bsz": True, "loss_agg_mode": mode}
    policy, _ = ppo_loss(ActorConfig(rollout_n=4, **shared), output, micro)
    value, _ = value_loss(CriticConfig(**shared), output, micro)
    return torch.stack([policy, value])


def assert_finite_step(network, micros, mode):
    for micro in micros:
        assert micro["input_ids"].offsets().diff().min() >= 2
        both = losses(network, micro, mode)
        assert both.isfinite().all()
        both.sum().backward()
    gradient = torch.cat([weight.grad.flatten() for weight in network.parameters()])
    assert gradient.isfinite().all()
    assert gradient.any()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("estimator", ["rollfit", "grpo", "gae"])
@pytest.mark.parametrize(("batching", "global_counts"), [(FIXED, False), (DYNAMIC, True)])
def test_advantages_and_losses_are_finite(data, network, mode, estimator, batching, global_counts):
    data = with_advantages(data, estimator)
    assert data.batch["advantages"].isfinite().all()
    micros = list(micro_batches(data, 2, batching, global_counts=global_counts))
    assert sum(map(len, micros)) == len(data)
    assert_finite_step(network, micros, mode)


@pytest.mark.parametrize("mode", MODES)
def test_a_busier_rank_forcing_one_row_per_micro_batch_finds_none_empty(data, network, mode):
    data = with_advantages(data, "gae")
    micros = list(micro_batches(data, 2, DYNAMIC, global_counts=True, min_num_micro_batch=6))
    assert len(micros) == len(data)
    assert_finite_step(network, micros, mode)


def test_without_global_counts_micro_batches_of_one_are_finite_only_if_arranged(rollouts, network):
    def micros(ranks, **layout):
        batch = build_batch(rollouts, BatchOptions(**WIDTHS, ranks=ranks, **layout))
        data = with_advantages(to_data_proto(batch), "rollfit")
        return micro_batches(data, ranks, SINGLE, global_counts=False)

    assert any(losses(network, micro, "token-mean").isnan().any() for micro in micros(1))
    for mode in MODES:
        assert_finite_step(network, micros(4, micro_batch_size=1), mode)


def test_verls_grpo_agrees_where_each_rollout_has_one_row(data):
    ours = data.batch["advantages"].clone()
    theirs = with_advantages(data, "grpo").batch["advantages"]
    plain = torch.from_numpy(data.non_tensor_batch["group_id"] == "plain")
    torch.testing.assert_close(ours[plain], theirs[plain])
    assert ours[plain].amax(dim=1).sort().values.tolist() == pytest.approx([0, 0.5, 0.5, 0.5], 1e-4)
    assert not torch.allclose(ours[~plain], theirs[~plain])  # the cut rollout votes twice there


def test_an_empty_row_fails_without_rollfit(data, network):
    data = with_advantages(data, "rollfit")
    data.batch["attention_mask"][data.batch["is_drop_mask"]] = 0  # a 400, padded
    empty = np.flatnonzero(data.batch["is_drop_mask"])[0]
    alone = data.batch["input_ids"][empty][data.batch["attention_mask"][empty].bool()]
    with pytest.raises((RuntimeError, IndexError)):
        network(input_ids=alone[None])
    with pytest.raises(AssertionError, match="prompt_len > 0"):
        for micro in micro_batches(data, 2, FIXED, global_counts=True):
            losses(network, micro, "token-mean")


def test_the_trainer_computes_the_logprobs_that_vllm_sampled_with(data, policy):
    """Which holds only if ids, masks and positions are what the model saw."""
    data = with_advantages(data, "rollfit")
    for micro in micro_batches(data, 1, SINGLE, global_counts=True):
        ids, positions = micro["input_ids"].values(), micro["position_ids"].values()
        with torch.no_grad():
            logits = policy(input_ids=ids[None], position_ids=positions[None]).logits[0]
        chosen = logits.log_softmax(-1).gather(1, ids.roll(-1)[:, None])[:, 0]
        mask = micro["response_mask"].bool()
        found = no_padding_2_padding(chosen, micro)[mask]
        torch.testing.assert_close(found, micro["rollout_log_probs"][mask], atol=5e-3, rtol=0)
