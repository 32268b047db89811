"""Token-in: a turn's prompt is the previous turn's ids, the sampled ids, and only what is new.

service.py      what the flow calls
sampled.py      reads a reply, and decides whether a prompt may be built on its ids
extendable.py   what the episode keeps of that
joining.py      makes the next prompt
probes.py       finds out whether a replica runs the ids that it is sent
"""
