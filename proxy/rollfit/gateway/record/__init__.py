"""Make a call's one record, and commit it before the agent has its answer.

making.py     the record and its notes
endings.py    why each generation really ended
unseen.py     the sampled ids whose text the agent never got
media.py      what the prompt held beside text
recorder.py   the commit, the metrics, and the store's upkeep
"""
