"""One call from start to finish. flow.py is the path, and stages.py has what it passes along."""
