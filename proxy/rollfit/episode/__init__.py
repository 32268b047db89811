"""Which earlier call each call of an episode builds on. No I/O.

An agent sends its whole history on every turn, so the calls of one episode form a tree. The gateway
finds each call's parent, and writes it into the record as a `Link`, from which the trainer makes
its conversations.

    matching   the two rules that find a parent: an exact one for ids, a tolerant one for messages
    lineage    the few digests of a request that the tolerant rule reads, which are stored
    history    digests of every character, with which token-in makes sure of a parent
    experts    which of a prompt's routed experts an earlier call already has
    tree       a finished episode's ids, with each shared prefix held once
"""
