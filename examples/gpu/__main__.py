"""Train with verl's own main_ppo on one GPU, without rollfit and then with it, and compare the two.

Both jobs have the same model, tasks, reward function and settings, and compute in bfloat16.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

SUMS = Path(__file__).with_name("sums.py")
POLLING = Path(__file__).with_name("polling.py")
TASKS_PER_STEP = 32
# Only these lines differ between the two jobs.
JOBS = {
    "without rollfit": [
        f"trainer.v1.sampler.custom_sampler.path='{POLLING}'",
        "trainer.v1.sampler.custom_sampler.name=QuickPolling",
    ],
    "with rollfit": [
        "+hydra.callbacks.rollfit._target_=rollfit.training.verl.Plugin",
        f"+rollfit.play='{SUMS}:play'",
        "+rollfit.failure_reward=0",
        "+rollfit.tools=false",
    ],
}
# PyTorch's own attention, on padded rows, spares the hours that FlashAttention takes to build.
# verl's actors reserve CPUs that they hardly use, and would wait for ever on a small machine.
RECIPE = f"""
    algorithm.adv_estimator=grpo
    data.train_batch_size={TASKS_PER_STEP} data.shuffle=false
    data.max_prompt_length=128 data.max_response_length=256
    actor_rollout_ref.model.use_remove_padding=false
    ++actor_rollout_ref.model.override_config.attn_implementation=sdpa
    actor_rollout_ref.actor.optim.lr=2e-6
    actor_rollout_ref.actor.ppo_mini_batch_size={TASKS_PER_STEP}
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=8
    actor_rollout_ref.actor.fsdp_config.dtype=bfloat16
    actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.dtype=bfloat16
    actor_rollout_ref.rollout.n=8 actor_rollout_ref.rollout.calculate_log_probs=true
    actor_rollout_ref.rollout.tensor_model_parallel_size=1
    actor_rollout_ref.rollout.gpu_memory_utilization=0.4
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=8
    trainer.n_gpus_per_node=1 trainer.val_before_train=false trainer.logger=[console,file]
    transfer_queue.backend.SimpleStorage.num_data_storage_units=1 ray_kwargs.ray_init.num_cpus=8
""".split()
NO_TELEMETRY = {
    "VLLM_NO_USAGE_STATS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}

Step = dict[str, float]  # what verl logged


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "scripts/gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="Qwen/Qwen2.5-0.5B-Instruct", help="%(default)s")
    parser.add_argument("--steps", type=int, default=20, help="of each job: %(default)s")
    parser.add_argument("--out", type=Path, help="a new folder for the logs: a temporary one")
    parser.add_argument("overrides", nargs="*", help="more of verl's settings, for both jobs")
    options = parser.parse_intermixed_args(arguments)
    if options.steps < 2:
        parser.error("--steps must be at least 2, since the first step's time is left out.")
    if options.out and options.out.exists():
        parser.error(f"{options.out} exists. Give --out a new folder.")
    return options


def write_tasks(path: Path, steps: int) -> None:
    import pandas  # here, so that --help needs nothing installed

    from examples.gpu import sums

    pandas.DataFrame(sums.tasks(TASKS_PER_STEP * steps, seed=0)).to_parquet(path)


def command(job: str, options: argparse.Namespace, tasks: Path) -> list[str]:
    return [
        *(sys.executable, "-m", "verl.trainer.main_ppo"),
        *JOBS[job],
        *RECIPE,
        f"reward.custom_reward_function.path='{SUMS}'",
        f"actor_rollout_ref.model.path='{options.model}'",
        f"data.train_files='{tasks}'",
        f"data.val_files='{tasks}'",  # verl wants one, although it does not validate here
        f"trainer.total_training_steps={options.steps}",
        *options.overrides,
    ]


def train(job: str, options: argparse.Namespace, tasks: Path) -> list[Step]:
    folder = tasks.parent / job.replace(" ", "-")
    folder.mkdir()
    output, log = folder / "output.txt", folder / "log.jsonl"
    print(f"Training {job}. verl's output goes to {output}", file=sys.stderr)
    env = os.environ | NO_TELEMETRY | {"VERL_FILE_LOGGER_PATH": str(log)}
    with output.open("w") as file:
        job_command = command(job, options, tasks)
        ended = subprocess.run(job_command, cwd=folder, env=env, stdout=file, stderr=file)
    if ended.returncode:
        last_lines = output.read_text(errors="replace").splitlines()[-40:]
        sys.exit("\n".join([*last_lines, f"The job {job} failed. {output} has all its output."]))
    return [json.loads(line)["data"] for line in log.read_text().splitlines()]


def figures(steps: Sequence[Step]) -> dict[str, float]:
    """By verl's own metrics, so that both jobs are measured alike."""

    def of(name: str) -> list[float]:
        return [step[name] for step in steps]

    rewards = of("critic/score/mean")
    quarter = max(1, len(steps) // 4)
    return {
        "Reward, first quarter of the steps": statistics.fmean(rewards[:quarter]),
        "Reward, last quarter": statistics.fmean(rewards[-quarter:]),
        "Logprob gap of a reply, mean": statistics.fmean(of("rollout_corr/log_ppl_abs_diff")),
        "Probability gap of a token, mean": statistics.fmean(
            of("training/rollout_probs_diff_mean")
        ),
        "Probability gap of a token, largest": max(of("training/rollout_probs_diff_max")),
        "Tokens of a reply": statistics.fmean(of("response_length/mean")),
        # The first step also warms everything up.
        "Generation of a step, median seconds": statistics.median(of("timing_s/gen")[1:]),
    }


def main() -> None:
    options = parse(sys.argv[1:])
    folder = (options.out or Path(tempfile.mkdtemp(prefix="rollfit-gpu-"))).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if Path(options.model).exists():  # each job runs in a folder of its own
        options.model = Path(options.model).resolve()
    tasks = folder / "tasks.parquet"
    write_tasks(tasks, options.steps)
    results = [figures(train(job, options, tasks)) for job in JOBS]
    print(" " * 38, *(f"{job:>16}" for job in JOBS))
    for name in results[0]:
        print(f"{name:38}", *(f"{result[name]:16.3g}" for result in results))


if __name__ == "__main__":
    main()
