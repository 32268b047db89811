"""Read stores: `rollfit show`, `rollfit view`, `rollfit report` and `rollfit export`.

    reading/   finds rollouts in the stores, and works out their figures and transcripts
    display/   the words, tables, charts and styles that the commands share
    show.py    a rollout, or a step's list of rollouts, in the terminal
    grep.py    a search's hits, in the terminal
    viewer/    the local web pages
    report/    a summary of whole stores, in the terminal or as one page
    export/    the records, or the policy's replies as data for fine-tuning

Nothing here decides what is trained. Every verdict, conversation and advantage comes from the
trainer's own code, under the options that the trainer recorded with the step.
"""
