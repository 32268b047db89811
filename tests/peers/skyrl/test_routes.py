"""Routed experts, as far as SkyRL's own batch. Their replay needs Megatron."""

from types import SimpleNamespace

from skyrl.train.generators.base import TrajectoryID
from skyrl.train.trainer import RayPPOTrainer
from skyrl.train.utils.trainer_utils import validate_generator_output

from rollfit.training.plugin.experts import stand_in_route
from rollfit.training.skyrl import rows
from rollfit.training.skyrl.config import job_of, read_arguments
from tests.peers import routed
from tests.peers.skyrl.test_config import documented

REPLAY = [
    "trainer.strategy=megatron",
    "trainer.policy.megatron_config.moe_enable_routing_replay=true",
]
ONE_GROUP = ["trainer.train_batch_size=1", "trainer.policy_mini_batch_size=1"]


def test_each_token_but_the_last_has_its_own_route(tmp_path):
    cfg, _ = read_arguments(
        [*documented(), *REPLAY, *ONE_GROUP, "generator.n_samples_per_prompt=3"]
    )
    assert cfg.generator.inference_engine.enable_return_routed_experts
    with routed.played(job_of(cfg, [], 0), tmp_path) as samples:
        group = [(TrajectoryID("g", seat), each) for seat, each in enumerate(samples.rollouts)]
        stand_in = stand_in_route(routed.CONFIG)
        output = rows.generator_output(rows.for_training(group), samples.options, stand_in)
    validate_generator_output(3, output, step_wise=True, routes_expected=True)

    trainer = object.__new__(RayPPOTrainer)
    trainer.cfg, trainer.all_metrics = cfg, {}
    trainer.tokenizer = SimpleNamespace(pad_token_id=0)
    trainer.dispatch = SimpleNamespace(get_lcm_dp_size=lambda: 1)
    output["rewards"] = [[0.0] * len(response) for response in output["response_ids"]]
    batch = trainer.convert_to_training_input(output, ["g"] * 3)
    for index in range(2):
        ids = batch["sequences"][index][batch["attention_mask"][index] == 1]
        routes = batch["rollout_expert_indices"][index]
        assert routes[: len(ids) - 1].tolist() == routed.routes_of(ids)
        assert (~batch["router_padding_mask"][index]).sum() == len(ids) - 1
