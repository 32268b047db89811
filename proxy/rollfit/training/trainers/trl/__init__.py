"""TRL's GRPOTrainer.

    rows           samples as what a `rollout_func` returns; it does not import TRL
    configuration  what the trainer's settings say of the job, and which of them are refused
    tasks          the dataset's rows, which TRL does not hand to a `rollout_func`
    driver         the main process's side: the gateway, the plays and the metrics
    rollout_func   what TRL calls in every process
    every_row      a trainer that takes all of a rollout's rows

These read parts of the trainer that TRL keeps private, so the extra bounds its version.
"""
