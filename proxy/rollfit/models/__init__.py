"""The models that the servers have, and how to count their prompts.

discovery.py    asks each replica what it serves
catalogue.py    makes one list of that, and finds the model that a call names
model.py        one model: its window, its tokenizer, its replicas
tokenizers.py   loads tokenizers in the background
counting.py     counts a prompt, here or on a replica
vision.py       learns what each size of image takes of a prompt
"""
