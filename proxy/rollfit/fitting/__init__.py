"""What is clamped, cut or dropped. No I/O, no clock and no await.

`fit` is the way in, and `tasks` finds the task that it is given. From the top down:

    chat, completions   count a request, and try ever shorter versions until one fits
    trim, opening       build the shorter versions of a conversation
    plan, spared        choose where the history is cut, the same way on every turn
    estimates           the sizes from which cuts are chosen
    caps, texts         shorten the texts inside a message
    exchanges           finds the structure of a conversation

`budget`, `counts`, `terms` and `result` hold the values that pass between them.
"""
