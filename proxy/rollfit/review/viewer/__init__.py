"""`rollfit view`: the stores as local web pages.

    app           the server and its routes
    visitors      keeps other sites and other users out
    addresses     each page's URL, how it is read and how it is written
    cache         the steps that have been read, and the reading that goes on between requests
    surveys       the searches and lists of tasks that pages have asked for, which also go on
    pages         the pages that list steps, rollouts and calls
    filtering     which rollouts a step's page lists, and in what order
    rollout_page  the page of one rollout
    pictures      a stored image, as a new PNG
    compare_page  two rollouts side by side
    search_page   a search's hits and charts
    task_pages    a run's tasks, and one task

A page is a function that returns a `WebPage`: the name of a file in `templates/`, and its values.
To add one, give it a query in `addresses` and a route in `app`.
"""
