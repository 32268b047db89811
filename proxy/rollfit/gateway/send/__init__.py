"""Send a call to a replica.

sending.py      one send, with a stream relayed as it comes
flaws.py        why a reply that came whole may still be no sample
resends.py      which failures are sent again, and where
continuing.py   a send that goes on with an aborted reply
experts.py      which experts each token was routed to
segments.py     which version of the weights sampled which tokens
trials.py       one-token calls that test a replica, so that no agent's call has to
samplers.py     calls that find out how a replica samples
"""
