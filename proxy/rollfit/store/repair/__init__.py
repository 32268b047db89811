"""Notice that a store's files are damaged or gone, and save what can be saved.

watch.py notices a file that was moved, deleted or cut, and rescue.py then saves its calls.
salvage.py copies the whole rows of a damaged file, which pages.py reads without SQLite.
causes.py tells the user why a store cannot be used.
"""
