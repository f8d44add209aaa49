"""Chunked prefill, and the prefix cache.

A matmul's rounding depends on how many tokens it takes at once, and below effort 1 rounding can
change which rows are read. So a prompt is cut at places that only its own tokens decide, and only
whole chunks are reused: a cached prefix has the very numbers that a new prefill would give.
"""

import itertools
from collections.abc import Container, Sequence
from typing import NamedTuple

from effort.runtime.model.route import Cache

LONGEST_CHUNK = 256
SHORTEST_CHUNK = 64  # each chunk costs a pass over the weights

Chunks = tuple[tuple[int, ...], ...]


def cut(tokens: Sequence[int], turn_ends: Container[int]) -> Chunks:
    """Chunks end with a chat's turns where they can, since that is where prompts part ways."""
    ends = [0]
    for end, token in enumerate(tokens, 1):
        enough = SHORTEST_CHUNK if token in turn_ends else LONGEST_CHUNK
        if end - ends[-1] >= enough or end == len(tokens):
            ends.append(end)
    return tuple(tuple(tokens[start:end]) for start, end in itertools.pairwise(ends))


def length(chunks: Chunks) -> int:
    return sum(map(len, chunks))


def shared(first: Chunks, second: Chunks) -> int:
    """How many chunks two prompts start with alike."""
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


class _Entry(NamedTuple):
    cache: Cache
    nbytes: int
    rewinds: bool


class PromptCache:
    """The KV caches of the latest prompts, within a number of bytes and of prompts."""

    def __init__(self, max_bytes: float, max_prompts: int) -> None:
        self._max_bytes, self._max_prompts = max_bytes, max_prompts
        self._entries: dict[Chunks, _Entry] = {}  # the oldest first

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self._entries.values())

    def take(self, chunks: Chunks) -> tuple[Cache | None, int]:
        """A cache, now the caller's, and how many of the chunks it holds."""
        found = [(self._usable(key, chunks), key) for key in self._entries]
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

    def holds(self, chunks: Chunks) -> int:
        """How many of the chunks `take` would give."""
        return max((self._usable(key, chunks) for key in self._entries), default=0)

    def branches(self, chunks: Chunks, prefix: int, turn_ends: Container[int]) -> set[int]:
        """The counts of chunks at which to copy a cache that cannot be rewound.

        All of them serve this prompt again, and all but the last the chat's next turn. A new chat
        shares the first `prefix` tokens, or if that is 0 the first turn. And where this prompt
        leaves a cached one, the next may too.
        """
        tokens = enumerate(itertools.chain(*chunks), 1)
        prefix = prefix or next((at for at, token in tokens if token in turn_ends), 0)
        within = sum(end <= prefix for end in itertools.accumulate(map(len, chunks)))
        known = max((shared(key, chunks) for key in self._entries), default=0)
        counts = {len(chunks), len(chunks) - 1, within}
        return counts | {known} if known > self.holds(chunks) else counts

    def _usable(self, key: Chunks, chunks: Chunks) -> int:
        count = shared(key, chunks)
        return count if count == len(key) or self._entries[key].rewinds else 0

    def keep(self, chunks: Chunks, cache: Cache, *, rewinds: bool) -> None:
        """A cache that rewinds is handed over. Any other is copied, so its user can go on."""
        if not chunks or (nbytes := cache.nbytes) > self._max_bytes:
            return
        self._entries.pop(chunks, None)
        while self._entries and (
            len(self._entries) >= self._max_prompts or self.nbytes + nbytes > self._max_bytes
        ):
            del self._entries[next(iter(self._entries))]
        self._entries[chunks] = _Entry(cache if rewinds else cache.copy(), nbytes, rewinds)
