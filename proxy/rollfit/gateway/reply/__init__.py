"""Answer the agent.

outbox.py     what goes out, and when
lean.py       leaves out the ids and logprobs that only rollfit asked for
refusals.py   whether a refused call gets a placeholder or the real error
overflow.py   the words for a prompt that is too long
breaker.py    notices a run that loses most of its rollouts
"""
