"""Reading a prompt in pieces, and keeping what was read for later prompts that start alike.

A product's rounding depends on how many tokens it takes at once, and below effort 1 rounding can
change which rows are read. So a prompt is cut at places that only its own tokens decide, and only
whole pieces are reused: a cached prompt is then the very numbers that reading it again would give.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from mlx_lm.models.cache import KVCache, QuantizedKVCache, RotatingKVCache

LONGEST_PIECE = 256
SHORTEST_PIECE = 64  # each piece costs a pass over the weights

Cache = list[Any]  # mlx-lm's: an object per layer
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


def can_rewind(cache: Cache, tokens: int) -> bool:
    """Whether the cache will still hold every token separately once it has `tokens` of them."""
    return all(
        tokens < layer.max_size
        if isinstance(layer, RotatingKVCache)
        else isinstance(layer, KVCache | QuantizedKVCache)
        for layer in cache
    )


def rewind(cache: Cache, tokens: int) -> None:
    for layer in cache:
        layer.trim(layer.offset - tokens)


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
            self._entries[key], cache = entry, copy.deepcopy(cache)
        if count < len(key):
            rewind(cache, length(key[:count]))
        return cache, count

    def _usable(self, key: Pieces, pieces: Pieces) -> int:
        pairs = zip(key, pieces, strict=False)
        shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        return shared if shared == len(key) or self._entries[key].rewinds else 0

    def keep(self, pieces: Pieces, cache: Cache, *, rewinds: bool) -> None:
        """A cache that rewinds is handed over. Any other is copied, so its user can go on."""
        if not pieces or (nbytes := sum(layer.nbytes for layer in cache)) > self._max_bytes:
            return
        self._entries.pop(pieces, None)
        while self._entries and (
            len(self._entries) >= self._max_prompts or self.nbytes + nbytes > self._max_bytes
        ):
            del self._entries[next(iter(self._entries))]
        self._entries[pieces] = _Entry(cache if rewinds else copy.deepcopy(cache), nbytes, rewinds)
