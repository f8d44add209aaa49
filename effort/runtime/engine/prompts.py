"""Reading a prompt in pieces, and keeping what was read for later prompts that start alike.

A product's rounding depends on how many tokens it takes at once, and below effort 1 rounding can
change which rows are read. So a prompt is cut at places that only its own tokens decide, and only
whole pieces are reused: a cached prompt is then the very numbers that reading it again would give.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Sequence
from typing import NamedTuple

from effort.runtime.model.route import Cache

LONGEST_PIECE = 256
SHORTEST_PIECE = 64  # each piece costs a pass over the weights

Pieces = tuple[tuple[int, ...], ...]


def cut(tokens: Sequence[int], turn_ends: Container[int]) -> Pieces:
    """Pieces end with a chat's turns where they can, since that is where prompts part ways."""
    ends = [0]
    for end, token in enumerate(tokens, 1):
        enough = SHORTEST_PIECE if token in turn_ends else LONGEST_PIECE
        if end - ends[-1] >= enough or end == len(tokens):
            ends.append(end)
    return tuple(tuple(tokens[start:end]) for start, end in itertools.pairwise(ends))


def length(pieces: Pieces) -> int:
    return sum(map(len, pieces))


def partings(pieces: Pieces, turn_ends: Container[int]) -> set[int]:
    """The counts of pieces after which a later prompt is likely to go another way.

    All of them serve this prompt again, and all but the last the chat's next turn. Those of the
    first turn, the system prompt, serve a new chat. Its last few tokens may share a piece with
    the next turn, and where they do, that piece is left out.
    """
    counts = {len(pieces) - 1, len(pieces)}
    for count, piece in enumerate(pieces):
        ends = [at for at, token in enumerate(piece, 1) if token in turn_ends]
        if ends:
            return counts | {count + (ends[0] == len(piece))}
    return counts


def shared(first: Pieces, second: Pieces) -> int:
    """How many pieces two prompts start with alike."""
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


class _Entry(NamedTuple):
    cache: Cache
    nbytes: int
    rewinds: bool


class PromptCache:
    """The prompts read last, all at one effort, within a number of bytes and of prompts."""

    def __init__(self, max_bytes: float, max_prompts: int) -> None:
        self._max_bytes, self._max_prompts = max_bytes, max_prompts
        self._entries: dict[Pieces, _Entry] = {}  # the oldest first

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self._entries.values())

    def take(self, pieces: Pieces) -> tuple[Cache | None, int]:
        """A cache, now the caller's, and how many of the pieces it holds."""
        found = [(self._usable(key, pieces), key) for key in self._entries]
        count, key = max(found, key=lambda pair: (pair[0], -len(pair[1])), default=(0, ()))
        if not count:
            return None, 0
        entry = self._entries.pop(key)
        cache = entry.cache
        # A prompt that carries a conversation on replaces the entry, which saves a copy.
        if not entry.rewinds or count < len(key) - 1:
            self._entries[key], cache = entry, cache.copy()
        if count < len(key):
            cache.rewind(length(key[:count]))
        return cache, count

    def holds(self, pieces: Pieces) -> int:
        """How many of the pieces `take` would give."""
        return max((self._usable(key, pieces) for key in self._entries), default=0)

    def _usable(self, key: Pieces, pieces: Pieces) -> int:
        count = shared(key, pieces)
        return count if count == len(key) or self._entries[key].rewinds else 0

    def keep(self, pieces: Pieces, cache: Cache, *, rewinds: bool) -> None:
        """A cache that rewinds is handed over. Any other is copied, so its user can go on."""
        if not pieces or (nbytes := cache.nbytes) > self._max_bytes:
            return
        self._entries.pop(pieces, None)
        while self._entries and (
            len(self._entries) >= self._max_prompts or self.nbytes + nbytes > self._max_bytes
        ):
            del self._entries[next(iter(self._entries))]
        self._entries[pieces] = _Entry(cache if rewinds else cache.copy(), nbytes, rewinds)
