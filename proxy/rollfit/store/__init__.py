"""One local SQLite file with every call and every finished rollout.

The format:  schema.py has the tables and rows.py their rows. delta.py keeps prompts small,
             and media.py their lists of images. files.py has the bytes that calls name.
Writing:     writer.py is the one thread that writes, to the file that served.py holds. Its jobs are
             in tables.py (calls), lifecycle.py (rollouts), steps.py and retention.py.
Reading:     reader.py reads for a trainer, with packing.py, and browser.py for a person. Both stand
             on snapshots.py. replies.py is the part of a record that a search reads.
Damage:      damage.py says what it looks like, and repair/ deals with it.
"""
