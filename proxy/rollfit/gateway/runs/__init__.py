"""What a trainer steers between steps.

gate.py       holds one run's calls during a weight update
gates.py      all the runs' gates, kept in the store
weights.py    the weights' version, and the salt that keeps their caches apart
restarts.py   replicas that have restarted, and so lost the latest weights
tenancy.py    which run the servers belong to
"""
