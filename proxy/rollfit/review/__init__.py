"""Show stores to a person: `rollfit show`, `rollfit view` and `rollfit report`.

    reading/   finds rollouts in the stores, and works out their figures and transcripts
    display/   the words, tables, charts and styles that the three commands share
    show.py    a rollout, or a step's list of rollouts, in the terminal
    viewer/    the local web pages
    report/    a summary of whole stores, in the terminal or as one page

Nothing here decides what is trained. Every verdict, conversation and advantage comes from the
trainer's own code, under the options that the trainer recorded with the step.
"""
