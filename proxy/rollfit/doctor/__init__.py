"""`rollfit doctor`: checks of a running gateway and its upstream, each with a remedy.

checks.py runs them in order, and session.py makes their requests. setup.py has the checks that need
only the gateway's status. probes.py has those that make calls, and sampling.py those of logprobs.
"""
