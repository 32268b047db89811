"""Read stores for a person: what `show`, `view` and `report` have in common.

    stores      several stores as one, and the episodes that an id names
    ruling      the trainer's own code, run on one rollout at a time
    steps       reads a step's rollouts into `lines`, of which `figures` are made
    transcript  one rollout, turn by turn
    changes     what a prompt kept, lost and added; `passages` makes text of that
    decoding    the tokenizer, and ids as text
    words       how values are put, the same in the terminal and on a page
    chart       figures over steps; `templates` sets Jinja up

Nothing here decides what is trained: every verdict, conversation and advantage is that of
`training.samples`, under the options that the trainer recorded with the step.
"""
