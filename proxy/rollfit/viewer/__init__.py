"""`rollfit show` in the terminal, and `rollfit view` as pages.

    terminal      a rollout, and a step's list, as text
    app           the routes, and what keeps other sites out
    library       the steps that have been read, and the reading that goes on between requests
    pages         what the lists show, and `rollout_page` a rollout; `templates/` says how
    query, links  a page's URL, read and written; `filters` is a step's
    tokens        a reply as coloured pieces

`review` reads the stores for both.
"""
