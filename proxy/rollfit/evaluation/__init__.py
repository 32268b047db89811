"""`rollfit eval`: play a file of tasks as a plug-in does, with no trainer, and add up the results.

    job      one eval from start to end
    tasks    reads and checks the file
    setup    finds the model, and digests all that decides how a rollout goes
    runs     names the run, and knows whether an eval was interrupted
    playing  reads what a run has played, and plays the rest
    figures  the metrics, from one rollout at a time
    summary  the metrics as text

The gateway, the plays and the verdicts are those of `training.plugin`.
"""

from rollfit.evaluation.job import Request, evaluate
from rollfit.evaluation.summary import as_text

__all__ = ["Request", "as_text", "evaluate"]
