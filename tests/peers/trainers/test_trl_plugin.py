"""TRL's own training loop, through the plug-in, on real vLLM whose weights it updates."""

import asyncio
import contextlib
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer
from trl.generation.vllm_client import VLLMClient

from rollfit.core.errors import ConfigError
from rollfit.training import Client, GatewayError, UntrainableError
from rollfit.training.plugin import PluginOptions
from rollfit.training.trl import EveryRowTrainer, RolloutFunc, recorded_reward
from rollfit.training.trl.configuration import job_of
from tests.peers.figures import shown_as_logged
from tests.peers.trainers import cpu, ranks, server, shop, tasks
from tests.peers.trainers.reference import (
    advantages,
    assert_step,
    calls_of_best_row,
    every_call,
    tokens,
)
from tests.support import servers, tiny_model
from tests.training.pages import run_block

KEY = "key-of-the-test"
MEAN_REWARD = (1 + 0.75 - 0.5 - 1 + 0.5 + 0.25 + 1 + 1) / 8
MEAN_EVAL_REWARD = (1 - 0.5 - 1 + 0.75) / 4


@pytest.fixture(scope="module", autouse=True)
def surroundings(tmp_path_factory):
    with cpu.without_nccl(), pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("trl"))
        patch.setenv("TMPDIR", str(Path.cwd()))  # which gets the gateways' stores
        patch.setenv("ROLLFIT_ADMIN_KEY", KEY)
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("tiny"))
    tiny_model.build(folder, seed=0)
    return folder


@pytest.fixture(scope="module")
def server_url(model):
    """$TEST_TRL_VLLM_URL names a running one that server.start() made."""
    if url := os.environ.get("TEST_TRL_VLLM_URL"):
        yield url
    else:
        with server.start(model) as vllm:
            yield vllm.url


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """A gateway that has yet to hear of TRL's server."""
    store = tmp_path_factory.mktemp("running") / "rollfit.db"
    nowhere = f"http://127.0.0.1:{servers.free_port()}"
    flags = "--max-response-tokens", 6, "--tokenizer", servers.MODEL
    with servers.rollfit(nowhere, store, *flags, ready="/health") as gateway:
        yield gateway.url


@pytest.fixture(scope="module")
def trainer_for(model, server_url, running):
    def trainer_for(run, kind=GRPOTrainer, *, options=(), parts=(), **settings):
        own = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server_url}
        own |= {"output_dir": run, "per_device_train_batch_size": 8}
        defaults = {"play": tasks.play, "failure_reward": -1, "gateways": running}
        rollout_func = stack.enter_context(RolloutFunc(**defaults | dict(options)))
        arguments = {"rollout_func": rollout_func, "reward_funcs": recorded_reward}
        arguments |= {"train_dataset": tasks.dataset(tasks.TRAINING), **dict(parts)}
        return kind(model=model, args=GRPOConfig(**cpu.SETTINGS | own | settings), **arguments)

    with contextlib.ExitStack() as stack:
        yield trainer_for


def logged(logs, name):
    return [log[name] for log in logs if name in log]


def spied(urls):
    def play(base_url, task):
        urls.add(base_url.partition("/rollouts/")[0])
        return tasks.play(base_url, task)

    return play


def by_step(url, run, mode="train"):
    with Client(url, run=run) as client:
        return {step: [r for r in client.rollouts(step) if r.mode == mode] for step in (0, 1, 2)}


@pytest.fixture(scope="module")
def page(model, server_url):
    """The page's script after its two steps, and an evaluation of two more datasets."""
    gateways = set()
    settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    settings |= {"per_device_eval_batch_size": 2, "output_dir": "runs/page"}
    trainer = run_block(
        "trl.md",
        vllm_url=server_url,
        settings=cpu.SETTINGS | cpu.EVALUATION | settings,
        model=model,
        train_dataset=tasks.dataset(tasks.TRAINING),
        eval_dataset=tasks.dataset(tasks.EVALUATION),
        play=spied(gateways),
    )["trainer"]
    (url,) = gateways
    with trainer.rollout_func:
        logs, validation = list(trainer.state.log_history), by_step(url, "page", "val")
        fates = {"overlong": [["overflows"]] * 3, "easy": [["answers"]] * 2}
        trainer.evaluate({name: tasks.dataset(each) for name, each in fates.items()})
        steps = by_step(url, "page")
    later = trainer.state.log_history[len(logs) :]
    return SimpleNamespace(url=url, logs=logs, steps=steps, validation=validation, later=later)


def test_each_step_trains_every_row_with_the_groups_advantages(page, model):
    assert logged(page.logs, "reward") == [MEAN_REWARD] * 2
    assert_step(model, "runs/page/checkpoint-1", page.steps[1], every_call)
    assert_step("runs/page/checkpoint-1", "runs/page/checkpoint-2", page.steps[2], every_call)


def test_the_server_samples_from_the_newest_weights_with_trls_settings(page):
    assert max(logged(page.logs, "sampling/sampling_logp_difference/max")) < 2e-3
    for step in (1, 2):
        calls = [call for rollout in page.steps[step] for call in every_call(rollout)]
        assert {call.weight_version for call in calls} == {step - 1}
        assert {call.sampling["temperature"] for call in calls} == {cpu.TEMPERATURE}
        assert {(call.response_cap, call.window) for call in calls} == {(6, server.WINDOW)}


def test_the_ledger_is_logged(page):
    for step in (1, 2):
        (log,) = [log for log in page.logs if log["step"] == step and "loss" in log]
        sampled = sum(tokens(every_call(rollout)) for rollout in page.steps[step])
        assert log["rollfit/tokens/sampled"] == log["rollfit/tokens/trained"] == sampled
        assert log["rollfit/rollouts"] == 8
        assert log["rollfit/dropped/prompt_too_long"] == log["rollfit/calls_truncated"] == 1
        assert log["rollfit/agent_errors"] == log["rollfit/failure_rewards"] == 1


def assert_shown(step, rollouts, logs):
    """With the advantages that `assert_step` finds in the weights."""
    (store,) = Path().glob("rollfit-*/page-*/*.db")
    (log,) = [log for log in logs if log["step"] == step and "loss" in log]
    lines = shown_as_logged(store, "page", step, log | {"rollfit/reward/mean": log["reward"]})
    shown = {line.rollout_id: line.advantage for line in lines}
    trained = dict(zip([each.rollout_id for each in rollouts], advantages(rollouts), strict=True))
    assert shown == pytest.approx(trained, abs=1e-6)  # within which TRL's epsilon shows


def test_the_viewer_has_trls_figures(page):
    for step in (1, 2):
        assert_shown(step, page.steps[step], page.logs)


def test_evaluation_is_apart_and_counts_its_failures(page):
    assert logged(page.logs, "eval_reward") == [MEAN_EVAL_REWARD] * 2
    assert logged(page.logs, "eval_rollfit/val/rollouts") == [4, 4]
    assert logged(page.logs, "eval_rollfit/val/dropped") == [1, 1]
    for step in (1, 2):
        calls = [call for rollout in page.validation[step] for call in every_call(rollout)]
        assert {(call.mode, call.weight_version) for call in calls} == {("val", step)}


@pytest.mark.parametrize(
    ("name", "rollouts", "dropped", "fate"),
    [("overlong", 3, 3, "overflows"), ("easy", 2, 0, "answers")],
)
def test_each_evaluation_dataset_has_its_own_figures(page, name, rollouts, dropped, fate):
    assert logged(page.later, f"eval_{name}_rollfit/val/rollouts") == [rollouts]
    assert logged(page.later, f"eval_{name}_rollfit/val/dropped") == [dropped]
    assert logged(page.later, f"eval_{name}_reward") == [tasks.REWARDS[fate]]


def test_closing_stops_the_gateway_that_was_started(page):
    with Client(page.url, retry_seconds=0) as client, pytest.raises(GatewayError):
        client.status()


def test_a_resumed_run_replaces_the_later_rollouts(page, trainer_for):
    """Under TRL's own GRPOTrainer, which trains each rollout's best row."""
    gateways, loops = set(), set()

    async def play(base_url, task):
        loops.add(asyncio.get_running_loop())
        return await asyncio.to_thread(spied(gateways), base_url, task)

    options = {"play": play, "gateways": None}
    trainer = trainer_for("resumed", options=options, run_name="page")
    with trainer.rollout_func:
        trainer.train(resume_from_checkpoint="runs/page/checkpoint-1")
        steps, validation = by_step(*gateways, "page"), by_step(*gateways, "page", "val")
        trainer.evaluate(tasks.dataset([["answers"]] * 2))
    assert (steps[1], validation[1]) == (page.steps[1], page.validation[1])
    assert len(steps[2]) == 8
    assert not {each.rollout_id for each in steps[2]} & {each.rollout_id for each in page.steps[2]}
    assert {call.weight_version for each in steps[2] for call in every_call(each)} == {1}
    assert_step("runs/page/checkpoint-1", "resumed/checkpoint-2", steps[2], calls_of_best_row)
    assert len(loops) == 1

    (log,) = [log for log in trainer.state.log_history if log["step"] == 2 and "loss" in log]
    sampled = sum(tokens(every_call(rollout)) for rollout in steps[2])
    trained = sum(tokens(calls_of_best_row(rollout)) for rollout in steps[2])
    assert log["rollfit/tokens/trained"] == trained
    assert log["rollfit/tokens/untrained/row_left_out"] == sampled - trained > 0
    assert log["rollfit/left_out_share"] == pytest.approx(1 - trained / sampled)
    assert_shown(2, steps[2], [log])


def test_grpo_trainer_stops_before_it_loses_most_of_a_rewritten_history(trainer_for):
    parts = {"train_dataset": tasks.dataset([["rewrites"]])}
    trainer = trainer_for("rewrites", parts=parts, per_device_train_batch_size=4)
    with pytest.raises(UntrainableError, match="Use EveryRowTrainer"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.fixture(scope="module")
def two_processes(model, server_url, running):
    return ranks.run("tests.peers.trainers.two_processes", model, server_url, running)


def test_two_processes_train_every_row_with_one_vote_a_rollout(two_processes, model, running):
    steps = by_step(running, "every-row")
    weights = [model, "every-row/checkpoint-1", "every-row/checkpoint-2"]
    for step in (1, 2):
        assert_step(weights[step - 1], weights[step], steps[step], every_call, loss_type="grpo")
    sampled = [sum(tokens(every_call(rollout)) for rollout in steps[step]) for step in (1, 2)]
    for seen in two_processes:
        assert seen["processes"] == 2
        assert logged(seen["logs"], "rollfit/tokens/trained") == sampled
        assert logged(seen["logs"], "rollfit/left_out_share") == [0, 0]
        assert min(logged(seen["logs"], "rollfit/rows")) >= 8 + 3
        assert logged(seen["logs"], "reward") == [MEAN_REWARD] * 2
        assert logged(seen["logs"], "eval_reward") == [MEAN_EVAL_REWARD] * 2
        assert max(logged(seen["logs"], "sampling/sampling_logp_difference/max")) < 2e-3


def test_an_untrainable_step_stops_every_process(two_processes):
    assert [seen["dropped"] for seen in two_processes] == [{"prompt_too_long": 8}] * 2


def test_any_other_error_of_the_main_process_stops_the_others(two_processes):
    main, other = (seen["error"] for seen in two_processes)
    assert main == "ZeroDivisionError"
    assert "The main process failed with ZeroDivisionError" in other


def test_every_row_with_an_entropy_bonus_a_reference_and_a_stream(trainer_for, model, running):
    parts = {"train_dataset": tasks.dataset(tasks.TRAINING).to_iterable_dataset()}
    settings = {"max_steps": 1, "entropy_coef": 0.5, "beta": 0.1, "pad_to_multiple_of": 8}
    trainer = trainer_for("bonus", EveryRowTrainer, parts=parts, **settings)
    sizes = []
    trainer.model.register_forward_pre_hook(
        lambda _, __, inputs: sizes.append(len(inputs["input_ids"])), with_kwargs=True
    )
    trainer.train()
    assert_step(
        model, "bonus/checkpoint-1", by_step(running, "bonus")[1], every_call, entropy_coef=0.5
    )
    assert logged(trainer.state.log_history, "kl") == [pytest.approx(0, abs=1e-6)]
    assert max(sizes) == 8 < sum(sizes) / 2


def test_a_customer_and_a_judge_carry_no_loss_and_a_fault_is_replayed(trainer_for, model, running):
    play = run_block("plug-ins.md", 1, **shop.names())["play"]
    parts = {"train_dataset": shop.dataset()}
    trainer = trainer_for("shop", EveryRowTrainer, options={"play": play}, parts=parts, max_steps=1)
    trainer.train()

    def calls_as(mode):
        return lambda rollout: [call for call in every_call(rollout) if call.mode == mode]

    tries = by_step(running, "shop")[1]
    rollouts = [each for each in tries if each.ending is None]
    assert (len(tries), len(rollouts)) == (9, 8)
    assert {each.task_id for each in tries} == {"refund", "exchange"}
    assert_step(model, "shop/checkpoint-1", rollouts, calls_as("train"))
    (log,) = [log for log in trainer.state.log_history if "loss" in log]
    for mode, calls, name in ("train", 2, "trained"), ("judge", 4, "untrained/judge"):
        own = list(map(calls_as(mode), rollouts))
        assert set(map(len, own)) == {calls}
        assert log[f"rollfit/tokens/{name}"] == sum(map(tokens, own))
    assert (log["rollfit/environment_faults"], log["rollfit/scores/turns"]) == (1, 5)
    assert log["rollfit/scores/politeness"] > 0


def test_an_evaluation_by_itself_discards_nothing(trainer_for, running):
    with Client(running, run="kept") as client:
        with client.rollout(step=1, mode="train"):
            pass
        trainer_for("kept").evaluate(tasks.dataset([["raises"]] * 2))
        assert len(client.rollouts(1)) == 1


def test_the_settings_are_printed_once(trainer_for, capsys):
    trainer = trainer_for("printed", max_tool_calling_iterations=3)
    trainer.evaluate(tasks.dataset([["raises"]] * 16))
    printed = capsys.readouterr().out
    assert printed.count("Replaced by play:\n  max_tool_calling_iterations\n") == 1


IMAGES = tasks.dataset(tasks.TRAINING).add_column("image", ["cat.png"] * 4)


@pytest.mark.parametrize(
    ("given", "remedy"),
    [
        ({"use_vllm": False}, "Set use_vllm=True"),
        ({"top_k": 20}, "Leave those three out"),
        ({"remove_unused_columns": True}, "remove_unused_columns=False"),
        ({"mask_truncated_completions": True}, "cut_rollouts"),
        ({"metric_for_best_model": "loss"}, "eval_reward"),
        ({"generation_kwargs": {"temperature": 2}}, "GRPOConfig's own fields"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "--default-chat-template-kwargs"),
        ({"options": {"batch": {"logprobs": False}}}, "Leave logprobs out"),
        ({"parts": {"reward_funcs": lambda **_: [0] * 8}}, "reward_funcs=recorded_reward"),
        ({"max_completion_length": 4}, "--max-response-tokens 4"),
    ],
)
def test_a_set_up_that_would_train_wrongly_is_refused(given, remedy, trainer_for, running):
    with pytest.raises(ConfigError, match=remedy):
        trainer_for("refused", **given).train()
    assert not by_step(running, "refused")[1]


def test_a_colocated_server_and_trls_own_tools_are_refused_together(trainer_for):
    trainer = trainer_for("refused")
    trainer.args.vllm_mode, trainer.tools = "colocate", [print]  # neither can be built here
    with pytest.raises(ConfigError, match=r'(?s)vllm_mode="server".*Move them into play'):
        trainer.train()


def test_tensor_parallelism_is_refused(trainer_for):
    trainer = trainer_for("refused")
    assert trainer._tp_size == 1
    trainer._tp_size = 2  # which needs GPUs
    with pytest.raises(ConfigError, match="Leave tp_size out"):
        trainer.train()


@pytest.mark.variant
def test_an_adapter_that_is_sent_by_itself_is_the_one_that_plays(trainer_for, model):
    flags = "--enable-lora", "--max-loras", 2
    with server.start(model, *flags, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1") as vllm:
        gateways = set()
        trainer = trainer_for(
            "lora",
            EveryRowTrainer,
            options={"play": spied(gateways), "gateways": None},
            parts={"peft_config": LoraConfig(r=8, lora_alpha=64)},
            vllm_server_base_url=vllm.url,
        )
        with trainer.rollout_func:
            trainer.train()
            steps = by_step(*gateways, "lora")
    logs = trainer.state.log_history
    for step in (1, 2):
        calls = [call for rollout in steps[step] for call in every_call(rollout)]
        assert {call.model for call in calls} == {f"trl-policy-v{step}"}
    assert logged(logs, "rollfit/tokens/trained") == logged(logs, "rollfit/tokens/sampled")
    assert max(logged(logs, "sampling/sampling_logp_difference/max")) < 2e-3


def test_raw_logprobs_are_refused_at_another_temperature(trainer_for, monkeypatch):
    real = VLLMClient.get_server_info

    def raw(client):
        info = real(client)
        assert info["model_config"]["logprobs_mode"] == "processed_logprobs"
        info["model_config"]["logprobs_mode"] = "raw_logprobs"
        return info

    monkeypatch.setattr(VLLMClient, "get_server_info", raw)
    one_task = tasks.dataset([["answers"]] * 2)
    with pytest.raises(ConfigError, match="--logprobs-mode processed_logprobs"):
        trainer_for("raw").evaluate(one_task)
    assert trainer_for("raw", temperature=1.0).evaluate(one_task)["eval_reward"] == 1


@pytest.mark.parametrize(("corrects", "raw_logprobs"), [(True, None), (False, "keep")])
def test_raw_logprobs_mask_only_a_loss_that_uses_them(trainer_for, corrects, raw_logprobs):
    job = job_of(trainer_for("raw", vllm_importance_sampling_correction=corrects))
    options = PluginOptions(play=tasks.play, failure_reward=0)
    assert options.batch_options(job).raw_logprobs == raw_logprobs


def test_trls_own_trainer_refuses_a_column_of_images(trainer_for):
    with pytest.raises(ConfigError, match="Use EveryRowTrainer"):
        trainer_for("refused", parts={"train_dataset": IMAGES}).train()


def test_every_row_needs_the_ready_rollout_func(trainer_for):
    rows = {"prompt_ids": [[1]] * 8, "completion_ids": [[2]] * 8, "logprobs": None}
    trainer = trainer_for("refused", EveryRowTrainer, parts={"rollout_func": lambda *_: rows})
    with pytest.raises(ConfigError, match="RolloutFunc"):
        trainer.train()
