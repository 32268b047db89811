"""`rollfit export`: what the stores hold, as lines of data. Each is made only when it is asked for.

lines      the way in: one export, and what the user is told about it
records    with no --format: every call, rollout and file, as it was recorded
replies    for fine-tuning: which rollouts are taken, and which of their replies
tokens     those replies in the ids that the model saw and sampled
messages   the same replies in chats, for any model's template
parquet    writes such lines as Parquet
"""
