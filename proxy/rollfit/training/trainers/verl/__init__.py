"""verl: the plug-in for its own `main_ppo`, and a DataProto for a trainer of the user's.

The plug-in fills two hooks of verl's configuration, since neither is enough. Only the agent loop
manager is given the prompts, and only the sampler's numbers reach verl's logger.

    refusals    set-ups that would train wrongly
    config      the options, the job and the sampling, from verl's configuration
    manager     in the trainer's process: the gateways, and a worker for each group
    worker      plays a group, and puts its rows into verl's queue
    rows        samples as verl's rows, laid out so that its GRPO gives rollfit's advantages
    sampler     waits for a step, checks it and logs it
    updates     gives every mini-batch its share of the rows with loss
    data_proto  no part of the plug-in, and the only module that older verls can import
"""
