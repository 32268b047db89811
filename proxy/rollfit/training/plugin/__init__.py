"""What every trainer's plug-in does between a user's `play` and the trainer's rows.

    options   what the user sets, and the `Job` that a plug-in reads from its trainer
    findings  what becomes of each of the trainer's settings, and which are refused
    releases  which releases of vLLM get the middleware
    gateways  starts the job's gateways, or finds them and checks their caps
    sandboxes how an agent in a sandbox reaches its gateway
    probe     makes one call that shows the servers to be fit for training
    plays     finds the user's function and runs it, whatever it raises and however long it hangs
    tasks     names each task
    task_images  puts a data set's images into its prompts
    player    opens, plays and finishes rollouts, replays failed tries, and reads samples
    steps     the checks and the metrics of a whole step
    vision    checks a row's images against the trainer's processor
    experts   a row's routed experts, and a stand-in where it has none
    joining   lays a rollout's rows end to end, for the trainer's own advantages

Rollouts have random ids and are read by id, so no row can come from before a restart. This package
serves verl/, trl/ and skyrl/. Users meet only the names of its options.
"""

from rollfit.training.plugin.gateways import connect, start_from
from rollfit.training.plugin.options import Job, PluginOptions, rendering_as_vllm
from rollfit.training.plugin.player import Played, Player
from rollfit.training.plugin.probe import check_servers
from rollfit.training.plugin.steps import check_step, evaluation_metrics, joined, step_metrics

__all__ = [
    "Job",
    "Played",
    "Player",
    "PluginOptions",
    "check_servers",
    "check_step",
    "connect",
    "evaluation_metrics",
    "joined",
    "rendering_as_vllm",
    "start_from",
    "step_metrics",
]
