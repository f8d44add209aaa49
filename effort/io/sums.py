"""A checksum for each tensor of a file, and for each leading run of its ranks.

A file's own checksum needs all of its bytes, in order. With these a reader can take any tensors,
or only their first ranks, and hash each chunk while it is in the CPU's cache.
"""

from collections.abc import Mapping
from typing import Any, Protocol

import xxhash

from effort.io.arrays import Spec

Sum = xxhash.xxh3_64
Sums = Mapping[str, list[str]]  # by tensor: of its first rank, of its first two, and on


class Hash(Protocol):
    def update(self, data: Any, /) -> None: ...


class Summer:
    """Takes a file's data in order. `ranks` counts those of each tensor that has several."""

    def __init__(self, specs: Mapping[str, Spec], ranks: Mapping[str, int]) -> None:
        counts = {name: ranks.get(name, 1) for name, spec in specs.items() if spec.nbytes}
        self.sums: dict[str, list[str]] = {name: [] for name in counts}
        self._due = [(n, specs[n].nbytes // counts[n]) for n in counts for _ in range(counts[n])]
        self._due.reverse()
        self._sum = Sum()

    def update(self, data: Any, /) -> None:
        data = memoryview(data)
        while data:
            name, left = self._due.pop()
            self._sum.update(data[:left])
            if left > len(data):
                self._due.append((name, left - len(data)))
                return
            data = data[left:]
            self.sums[name].append(self._sum.hexdigest())
            if self._due and self._due[-1][0] != name:
                self._sum.reset()
