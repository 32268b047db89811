"""What is clamped, cut or dropped. No I/O, no clock and no await.

`fit` is the way in, and `extension` is the way in for a prompt that goes as ids. From the top down:

    chat, completions   count a request, and try ever shorter versions until one fits
    trim                builds the shorter versions of a conversation
    plan                chooses where the history is cut, the same way on every turn
    estimates           the sizes from which cuts are chosen
    caps, texts         shorten the texts inside a message
    images              the sizes of images, and the marker that replaces an old one
    exchanges           finds the structure of a conversation

`budget`, `counts` and `result` hold the values that pass between them. `tasks` finds the messages
that a cut must keep, `sources` says whose text fills a prompt, and `folding` moves late system
messages.
"""
