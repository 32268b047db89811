import random

import numpy as np

from rollfit.episode.tree import ROOT, TokenTree


def as_bytes(ids):
    return np.array(ids, "<i4").tobytes()


def test_the_tree_answers_as_plain_lists_do():
    for seed in range(100):
        draw, tree = random.Random(seed), TokenTree()
        held = {ROOT: ()}
        for writer in range(12):
            base = draw.choice(list(held))
            kept = draw.randint(0, len(held[base]))
            added = draw.choices([1, 2, 257], k=draw.randint(0, 5))
            node, _ = tree.extend(tree.prefix(base, kept), as_bytes(added), writer)
            ids = (*held[base][:kept], *added)
            assert held.setdefault(node, ids) == ids
        assert len(set(held.values())) == len(held)

        marked = {node for node in held if draw.random() < 0.4}
        longest_prefix = tree.longest_prefix_among(marked)
        for node, ids in held.items():
            start = draw.randint(0, len(ids))
            assert tree.read(node, start) == as_bytes(ids[start:])
            prefixes = [each for each in marked if ids[: len(held[each])] == held[each]]
            assert longest_prefix(node) == max(prefixes, key=tree.length, default=ROOT)
            other = draw.choice(list(held))
            shared = max(n for n in range(len(ids) + 1) if ids[:n] == held[other][:n])
            assert tree.shared(node, other) == shared
