"""Token-in: a turn's prompt is the previous turn's ids, the sampled ids, and only what is new.

`service` is what the flow calls. `memory` keeps the ids, `sampled` reads a reply into it, `joining`
makes the next prompt, and `probes` finds out whether a replica runs the ids that it is sent.
"""
