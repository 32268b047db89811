"""One call from start to finish. Read flow.py first: it is the one path that every call takes.

The folders are its stages, in order:

    request/    admit the call and read what it asks
    fit/        count the prompt and make it fit
    token_in/   or extend the ids of the turn before
    send/       send it to a replica, and again if that is safe
    record/     make its one record and commit it
    reply/      answer the agent, with a placeholder if the call was refused

And what the calls share:

    stages.py     the values that pass from stage to stage
    episode.py    all that is remembered of one attempt; episodes.py keeps those
    runs/         pauses, weights, and whose the servers are
    heavy.py      threads for the work on large bodies
    service.py    builds all these parts and keeps them running
"""
