"""What every trainer's plug-in does between a user's `play` and the trainer's rows.

    options     what the user sets, in the same words under every trainer
    plays       finds the user's function
    running     runs it once, whatever it raises and however long it hangs
    job         what a plug-in reads from its trainer's configuration
    rendering   the gateways' flags that must match the servers'
    gateways    starts them, or finds them and checks their caps
    probe       one call that shows a server to be fit for training
    player      opens, plays and finishes rollouts, and reads them as samples
    validation  the same rules, for rollouts that are only scored
    steps       the checks and the metrics of a whole step

Rollouts have random ids and are read by id, so no row can come from before a restart. This is for
the folders in `trainers/`. Users meet only the options' names.
"""

from rollfit.training.plugin.gateways import connect, start_from
from rollfit.training.plugin.job import Job
from rollfit.training.plugin.options import PluginOptions
from rollfit.training.plugin.player import Played, Player
from rollfit.training.plugin.probe import check_servers
from rollfit.training.plugin.rendering import rendering_as_vllm
from rollfit.training.plugin.steps import check_step, joined, step_metrics

__all__ = [
    "Job",
    "Played",
    "Player",
    "PluginOptions",
    "check_servers",
    "check_step",
    "connect",
    "joined",
    "rendering_as_vllm",
    "start_from",
    "step_metrics",
]
