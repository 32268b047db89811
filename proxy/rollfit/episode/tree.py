"""The ids of one rollout, with each shared prefix held once.

A node stands for the ids on its path from the root, so equal sequences are the same node, and a
sequence extends another if that is its ancestor. Prompts 1 2 3 and 1 2 4 5 give

    root -- [1 2] -+- [3]
                   +- [4 5]

Adding a sequence costs what it adds, and rows refer to nodes. So a rollout takes the time and the
memory of its new ids, even where every turn is a row of its own.
"""

from collections.abc import Callable, Container

from rollfit.episode.matching import shared_bytes

ROOT = 0
_SIZE = 4  # bytes of an id


class TokenTree:
    """Nodes are numbers, and keep their meaning as the tree grows. Ids are int32 bytes."""

    def __init__(self) -> None:
        self._parents = [ROOT]
        self._pieces = [b""]
        self._lengths = [0]
        self._writers = [-1]
        self._children: dict[tuple[int, bytes], int] = {}  # by the parent and the first id

    def length(self, node: int) -> int:
        return self._lengths[node]

    def writer(self, node: int) -> int:
        """The position of the call that first added the node's last id."""
        return self._writers[node]

    def prefix(self, node: int, length: int) -> int:
        """The node of the first `length` ids of `node`."""
        while node != ROOT and self._lengths[self._parents[node]] >= length:
            node = self._parents[node]
        if self._lengths[node] <= length:
            return node
        return self._split(node, length - self._lengths[self._parents[node]])

    def extend(self, node: int, ids: bytes, writer: int) -> tuple[int, int]:
        """The node of `ids` after `node`, and the longest part of that which was there already."""
        rest = memoryview(ids)
        while rest:
            child = self._children.get((node, bytes(rest[:_SIZE])))
            if child is None:
                return self._add(node, bytes(rest), writer), node
            piece = self._pieces[child]
            if bytes(rest[: len(piece)]) != piece:
                child = self._split(child, shared_bytes(piece, rest) // _SIZE)
            node = child
            rest = rest[len(self._pieces[node]) :]
        return node, node

    def seal(self) -> None:
        """Free what only adding needs."""
        self._children = {}

    def read(self, node: int, start: int = 0) -> bytes:
        """The node's ids from position `start` on."""
        pieces = []
        while self._lengths[node] > start:
            parent = self._parents[node]
            skipped = max(start - self._lengths[parent], 0)
            pieces.append(self._pieces[node][skipped * _SIZE :])
            node = parent
        return b"".join(reversed(pieces))

    def shared(self, one: int, other: int) -> int:
        """How many leading ids two nodes have in common."""
        while one != other:
            if self._lengths[one] < self._lengths[other]:
                one, other = other, one
            one = self._parents[one]
        return self._lengths[one]

    def longest_prefix_among(self, marked: Container[int]) -> Callable[[int], int]:
        """A function from a node to the longest marked one that it starts with, else the root."""
        known = {ROOT: ROOT}

        def find(node: int) -> int:
            path = []
            while node not in marked and node not in known:
                path.append(node)
                node = self._parents[node]
            found = known.get(node, node)
            known.update(dict.fromkeys(path, found))
            return found

        return find

    def _add(self, parent: int, piece: bytes, writer: int) -> int:
        node = len(self._parents)
        self._parents.append(parent)
        self._pieces.append(piece)
        self._lengths.append(self._lengths[parent] + len(piece) // _SIZE)
        self._writers.append(writer)
        self._children[parent, piece[:_SIZE]] = node
        return node

    def _split(self, node: int, count: int) -> int:
        """Put a new node above this one, with the first `count` ids of its piece."""
        piece = self._pieces[node]
        upper = self._add(self._parents[node], piece[: count * _SIZE], self._writers[node])
        self._parents[node] = upper
        self._pieces[node] = piece[count * _SIZE :]
        self._children[upper, self._pieces[node][:_SIZE]] = node
        return upper
