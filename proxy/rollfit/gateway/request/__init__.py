"""Admit a call and read what it asks.

admission.py   holds it to what the trainer decided when it opened the rollout
asking.py      turns its bytes into a request for the model, and finds its parent
histories.py   parses only what is new since the episode's previous request
images.py      refuses a broken image, and takes out the names that would hide its pixels
grammars.py    takes out the grammars that would keep its turn from training
answers.py     notices a grader, which quotes what the policy answered
retries.py     finds the call that an SDK's retry supersedes
"""
