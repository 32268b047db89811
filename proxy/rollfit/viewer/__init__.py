"""`rollfit show` in the terminal, and `rollfit view` as pages. `review` reads for both.

terminal   a rollout, and a step's list, as text
library    the steps that have been read, and the reading that goes on between requests
pages      what each page shows; `templates/` and `static/` say how
filters    a step page's query
links      every page's URL
tokens     a reply as coloured pieces
app        the routes, and what keeps other sites out
"""
