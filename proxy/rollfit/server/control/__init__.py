"""The routes under /rollfit/, which a trainer calls with the admin key.

rollouts.py opens, finishes and discards rollouts, and reading.py gives their records.
steering.py pauses and resumes the gateway, and sets its replicas. bodies.py reads requests for all.
"""
