"""main_ppo takes two recipes on real vLLM: PPO with a critic, and a LoRA that a teacher distils."""

import math
import statistics
from collections import Counter
from types import SimpleNamespace

import pandas as pd
import peft
import pytest
import torch
from omegaconf import OmegaConf
from transformers import AutoModelForCausalLM, AutoTokenizer
from verl.trainer.ppo.core_algos import compute_gae_advantage_return

from rollfit.core.errors import ConfigError
from rollfit.training.verl.check import composed
from rollfit.training.verl.config import checked_options
from rollfit.training.verl.manager import policy_on
from tests.peers.figures import shown_as_logged
from tests.peers.verl import agent, launch
from tests.peers.verl.versions import weights_of
from tests.support import servers

RUN = "verl_examples/gsm8k"  # verl's default project and experiment
FAILURE_REWARD = -1  # the page's
ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{name}" for name in ("actor", "model", "rollout"))
GAMMA, LAMBDA, KL_COEFFICIENT = 0.9, 0.8, 0.1
LONGEST, BUFFER, PENALTY = 40, 32, 0.5
# The turns of each fate's main conversation. The limit of three turns ends `sub_agents`.
MAIN = {
    "one_turn": [0],
    "three_turns": [0, 1, 2],
    "interleaved": [0, 2],
    "overflow_on_turn_1": [],
    "sub_agents": [0],
}
# Each task's seats, as (fate, what play returns).
PPO_TASKS = {
    "a": [("three_turns", None), ("overflow_on_turn_1", -3)],
    "b": [("interleaved", None), ("sub_agents", 9)],
    "c": [("interleaved", 2), ("overflow_on_turn_1", None)],
    "d": [("interleaved", None), ("interleaved", 1)],
    "e": [("one_turn", None), ("overflow_on_turn_1", -2)],
    "f": [("sub_agents", 9), ("three_turns", 3)],
}
STEPS = {1: "abc", 2: "def"}
# As a recipe would have it, with the older names of the reward's settings.
PPO = f"""
    algorithm.adv_estimator=gae algorithm.gamma={GAMMA} algorithm.lam={LAMBDA} {ROLLOUT}.n=2
    algorithm.use_kl_in_reward=true algorithm.kl_ctrl.kl_coef={KL_COEFFICIENT}
    {ACTOR}.use_dynamic_bsz=true {ACTOR}.ppo_max_token_len_per_gpu=160
    critic.ppo_mini_batch_size=3 critic.optim.lr=0.01
    custom_reward_function.path={agent.__file__} custom_reward_function.name=compute_score
    reward_model.reward_manager=dapo +reward_model.reward_kwargs.max_resp_len={LONGEST}
    +reward_model.reward_kwargs.overlong_buffer_cfg={{enable:true,len:{BUFFER},penalty_factor:{PENALTY},log:false}}
    {ROLLOUT}.multi_turn.max_assistant_turns=3 trainer.test_freq=2
""".split()
_CRITIC_ON_THE_CPU = """
    critic.model._target_=tests.peers.verl.roles.CriticModel critic.model.use_remove_padding=false
    +critic.model.override_config.attn_implementation=sdpa critic.fsdp.use_torch_compile=false
    actor_rollout_ref.ref.fsdp_config.use_torch_compile=false
""".split()  # noqa: SIM905

# The second step has fewer rows with loss than a mini-batch, so a masked row is a micro-batch.
DISTILLED_TASKS = {
    "a": [("interleaved", None)],
    "b": [("overflow_on_turn_1", None)],
    "c": [("sub_agents", None)],
    "d": [("one_turn", None)],
    "e": [("overflow_on_turn_1", None)],
    "f": [("one_turn", None)],
}
TEACHER = "distillation.teacher_models.teacher_model"
DISTILLATION = f"""
    {ROLLOUT}.n=1 {ROLLOUT}.temperature=1 {ACTOR}.ppo_mini_batch_size=3 {MODEL}.lora_rank=8
    {ROLLOUT}.load_format=safetensors
    distillation.enabled=true distillation.nnodes=1 distillation.n_gpus_per_node=1
    {TEACHER}.inference.tensor_model_parallel_size=1
    distillation.distillation_loss.loss_mode=k1
    distillation.distillation_loss.use_policy_gradient=true
    distillation.distillation_loss.use_task_rewards=false
    reward.reward_model.enable=true reward.reward_model.enable_resource_pool=true
    reward.reward_model.nnodes=1 reward.reward_model.n_gpus_per_node=1
    reward.reward_model.rollout.name=vllm reward.reward_model.rollout.free_cache_engine=false
    reward.reward_model.rollout.tensor_model_parallel_size=1
""".split()
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role ~ mark ~ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ mark }}{% endif %}"
)
DISTILLATION += [
    f"{MODEL}.custom_chat_template='{TEMPLATE}'",
    "+data.apply_chat_template_kwargs.mark=':'",
]


def main_ppo(folder, model, server_url, tasks, *recipe):
    def rows(tasks):
        for name, seats in tasks.items():
            yield {
                "prompt": [{"role": "user", "content": f"This is task {name}."}],
                "data_source": "fates",
                "reward_model": {"ground_truth": name},
                "name": name,
                "fates": [fate for fate, _ in seats],
                "rewards": [reward for _, reward in seats],
            }

    pd.DataFrame(rows(tasks)).to_parquet(folder / "train.parquet")
    pd.DataFrame(rows({"val": [("one_turn", None)]})).to_parquet(folder / "val.parquet")
    more = [f"{MODEL}.external_lib=tests.peers.verl.roles", "reward.num_workers=1"]
    more += ["trainer.val_before_train=false", "ray_kwargs.ray_init.num_gpus=3"]
    more.append("ray_kwargs.ray_init.num_cpus=16")
    return launch.main_ppo(folder, model, folder, server_url, *more, *recipe)


@pytest.fixture(scope="module")
def ppo(tmp_path_factory, model, server_url):
    critic = [f"critic.model.path={model}", *_CRITIC_ON_THE_CPU]
    return main_ppo(tmp_path_factory.mktemp("ppo"), model, server_url, PPO_TASKS, *PPO, *critic)


@pytest.fixture(scope="module")
def lora_url(model):
    """With the recipe's template, as the plug-in has verl pass it on, and verl's flags for LoRA."""
    config = composed(launch.documented()[1] + DISTILLATION)
    checked_options(config)
    flags = launch.vllm_flags(
        OmegaConf.to_container(config.actor_rollout_ref.rollout.engine_kwargs.vllm)
    )
    flags += [
        "--enable-lora",
        "--max-lora-rank",
        8,
        "--middleware",
        "tests.peers.verl.routes.serve",
    ]
    with launch.start_vllm(model, *flags) as server:
        yield server.url


@pytest.fixture(scope="module")
def distilled(tmp_path_factory, model, lora_url):
    """The student starts from a random adapter, and its teacher is the base model."""
    folder = tmp_path_factory.mktemp("distilled")
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), lora).save_pretrained(folder)
    paths = [f"{MODEL}.lora_adapter_path={folder}", f"{TEACHER}.model_path={model}"]
    paths.append(f"reward.reward_model.model_path={model}")
    return main_ppo(folder, model, lora_url, DISTILLED_TASKS, *DISTILLATION, *paths)


@pytest.fixture(scope="module")
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model)


def with_loss(rows):
    """Each token with loss, as all ids up to it, with its row and its place in the response."""
    for row in rows:
        for at, mask in enumerate(row["response_mask"]):
            if mask:
                yield tuple(row["prompts"] + row["responses"][: at + 1]), row, at


def sampled(run, task, seat, tasks=PPO_TASKS):
    """The rollout's tokens in the order of its turns, each as all ids up to it."""
    turns = [] if tasks[task][seat][0] == "overflow_on_turn_1" else run.turns(task, seat)
    return [tuple(prompt + reply[: at + 1]) for prompt, reply in turns for at in range(len(reply))]


def response_of(run, task, seat, fate):
    """All of the main conversation after its first prompt."""
    turns = [run.turns(task, seat)[turn] for turn in MAIN[fate]]
    if not turns:
        return []
    return [*turns[-1][0], *turns[-1][1]][len(turns[0][0]) :]


def reward_of(run, tokenizer, task, seat):
    fate, reward = PPO_TASKS[task][seat]
    response = response_of(run, task, seat, fate)
    if fate == "sub_agents":
        reward = FAILURE_REWARD
    elif reward is None:
        text = tokenizer.decode(response, skip_special_tokens=True)
        reward = agent.compute_score("fates", text, task)["score"]
    return reward - PENALTY * max(len(response) - (LONGEST - BUFFER), 0) / BUFFER


@pytest.mark.parametrize("step", STEPS)
def test_ppo_trains_on_verls_gae_of_the_rollouts_unsplit(ppo, tokenizer, step):
    figures = {
        ids: SimpleNamespace(
            value=row["values"][at], kl=row["old_log_probs"][at] - row["ref_log_prob"][at]
        )
        for ids, row, at in with_loss(ppo.rows(step))
    }
    seats = [(task, seat) for task in STEPS[step] for seat in (0, 1) if sampled(ppo, task, seat)]
    rollouts = [sampled(ppo, *seat) for seat in seats]
    rewards, values, mask = torch.zeros(3, len(seats), max(map(len, rollouts)))
    for index, (seat, tokens) in enumerate(zip(seats, rollouts, strict=True)):
        for at, ids in enumerate(tokens):
            rewards[index, at] = -KL_COEFFICIENT * figures[ids].kl
            values[index, at], mask[index, at] = figures[ids].value, 1
        rewards[index, len(tokens) - 1] += reward_of(ppo, tokenizer, *seat)
    advantages, returns = compute_gae_advantage_return(rewards, values, mask, GAMMA, LAMBDA)
    all_ids = [ids for tokens in rollouts for ids in tokens]
    for role, name, of_all in (("actor", "advantages", advantages), ("critic", "returns", returns)):
        expected = sorted(zip(all_ids, of_all[mask.bool()].tolist(), strict=True))
        found = sorted((ids, row[name][at]) for ids, row, at in with_loss(ppo.rows(step, role)))
        assert [ids for ids, _ in found] == [ids for ids, _ in expected]
        assert [x for _, x in found] == pytest.approx([x for _, x in expected], abs=1e-5)
    assert (max(abs(each.kl) for each in figures.values()) > 0.1) == (step == 2)


@pytest.mark.parametrize(("step", "rollouts", "overflows"), [(1, 4, 2), (2, 5, 1)])
def test_ppo_makes_the_recipes_updates_whatever_the_rows(ppo, step, rollouts, overflows):
    logged = ppo.logged(step)
    assert logged["rollfit/dropped/prompt_too_long"] == overflows
    assert logged["rollfit/rows"] > 2 * rollouts - 1
    for role, size in (("actor", 2), ("critic", 6)):
        assert len({row["update"] for row in ppo.rows(step, role)}) == math.ceil(rollouts / size)
        assert 0 < logged[f"{role}/grad_norm"] < math.inf


def test_verls_reward_function_and_its_overlong_buffer_reach_the_store(ppo, tokenizer):
    (store,) = ppo.folder.glob("rollfit-*/*/*.db")
    lines = shown_as_logged(store, RUN, 1, ppo.logged(1))
    expected = [reward_of(ppo, tokenizer, task, seat) for task in STEPS[1] for seat in (0, 1)]
    assert sorted(line.reward for line in lines) == pytest.approx(sorted(expected))
    assert len(response_of(ppo, "a", 0, "three_turns")) > LONGEST - BUFFER
    assert {line.advantage for line in lines} == {None}  # each token has its own


def test_validation_has_the_reward_functions_own_figures(ppo, tokenizer):
    text = tokenizer.decode(response_of(ppo, "val", 0, "one_turn"), skip_special_tokens=True)
    accuracy = agent.compute_score("fates", text, "val")["acc"]
    assert ppo.logged(2)["val-core/fates/acc/mean@1"] == pytest.approx(accuracy)


@pytest.fixture(scope="module")
def logprob_by(model):
    """Of the last of these ids, by transformers: with the base model, or with an adapter on it."""

    def scorer(adapter=None):
        network = AutoModelForCausalLM.from_pretrained(model)
        if adapter:
            network = peft.PeftModel.from_pretrained(network, adapter)

        @torch.no_grad()
        def logprob(ids):
            logits = network(input_ids=torch.tensor([ids[:-1]]), logits_to_keep=1).logits
            return float(logits[0, -1].log_softmax(-1)[ids[-1]])

        return logprob

    return scorer


def test_tokens_were_sampled_from_the_adapter_of_the_step_before(distilled, logprob_by):
    first, second = (logprob_by(weights_of(distilled.folder, step)) for step in (0, 1))
    for step, own, other in ((1, first, logprob_by()), (2, second, first)):
        tokens = list(with_loss(distilled.rows(step)))
        sampled_with = [row["rollout_log_probs"][at] for _, row, at in tokens]
        trainers = [row["old_log_probs"][at] for _, row, at in tokens]
        assert sampled_with == pytest.approx(trainers, abs=1e-3)
        assert sampled_with == pytest.approx([own(ids) for ids, *_ in tokens], abs=1e-3)
        assert sampled_with != pytest.approx([other(ids) for ids, *_ in tokens], abs=0.1)


@pytest.mark.parametrize("step", STEPS)
def test_the_teacher_scores_every_row_in_groups_of_one(distilled, logprob_by, step):
    teacher = logprob_by()
    tokens = list(with_loss(distilled.rows(step)))
    expected = [ids for task in STEPS[step] for ids in sampled(distilled, task, 0, DISTILLED_TASKS)]
    assert Counter(ids for ids, *_ in tokens) == Counter(expected)
    teachers = [row["teacher_logprobs"][len(ids) - 2][0] for ids, row, _ in tokens]
    assert teachers == pytest.approx([teacher(ids) for ids, *_ in tokens], abs=1e-3)
    students = [row["old_log_probs"][at] for _, row, at in tokens]
    gap = statistics.mean(students) - statistics.mean(teachers)
    assert distilled.logged(step)["actor/distillation/loss"] == pytest.approx(gap, abs=1e-3)
    assert distilled.logged(step)["actor/grad_norm"] > 0


def test_prompts_follow_the_recipes_template(distilled, tokenizer):
    """The third turn extends the first, which needs the gateway to have the template too."""
    (first, reply), _, (third, _) = distilled.turns("a", 0)
    rendered = "<|im_start|>user:This is task a.<|im_end|><|im_start|>assistant:"
    assert tokenizer.decode(first) == rendered
    assert third[: len(first + reply)] == first + reply


def test_a_reward_model_scores_the_main_conversation(distilled, tokenizer):
    """Its stand-in counts the characters of the chat."""
    (store,) = distilled.folder.glob("rollfit-*/*/*.db")
    reply = tokenizer.decode(response_of(distilled, "a", 0, "interleaved"))
    chat = [
        {"role": "user", "content": "This is task a."},
        {"role": "assistant", "content": reply.replace(tokenizer.eos_token, "")},
    ]
    shown = tokenizer.apply_chat_template(chat, tokenize=False).removeprefix(tokenizer.bos_token)
    lines = shown_as_logged(store, RUN, 1, distilled.logged(1))
    assert len(shown) in [line.reward for line in lines]


def test_an_adapter_that_is_not_loaded_is_not_served(distilled, lora_url, model):
    """verl's own loops would sample the frozen base."""
    assert policy_on(lora_url, is_adapter=True) == "123"
    servers.fetch(f"{lora_url}/load_adapter", {"path": None})
    with pytest.raises(OSError, match="404"):
        servers.fetch(f"{lora_url}/v1/completions", {"model": "123", "prompt": "Hi"})
    with pytest.raises(ConfigError, match=r"lora\.merge=true"):
        policy_on(lora_url, is_adapter=True)
    assert policy_on(lora_url, is_adapter=False) == str(model)
