"""Tensors that check what they read against the index's checksums."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from effort.errors import EffortError
from effort.io.arrays import Allocate
from effort.io.sums import Hash, Sum
from effort.io.tensorfile import Header, Stored

MEND = "run the conversion, or the merge, again to mend it"


class DamagedError(EffortError):
    """A file of a bucket folder is not as it was written."""


def damaged(path: Path, evidence: str) -> DamagedError:
    return DamagedError(f"{path} is damaged ({evidence}): {MEND}")


def shard_record(header: Header) -> dict[str, Any]:
    """What an index keeps about a shard."""
    own = {key: header.metadata[key] for key in ("checksum", "source") if key in header.metadata}
    tensors = {name: " ".join(sums) for name, sums in header.sums.items()}
    return own | {"header": Sum(header.raw).hexdigest(), "tensors": tensors}


class Guard:
    """Checks the headers of a model's shards now, and their data when it is read."""

    def __init__(self, shards: Mapping[str, Header], records: Mapping[str, Any]) -> None:
        self._shards, self._records, self._order = shards, records, list(shards)
        self._failures: dict[str, Future[bool]] = {}
        self._worker = ThreadPoolExecutor(1)
        for name, header in shards.items():
            if records.get(name, {}).get("header") not in (None, Sum(header.raw).hexdigest()):
                raise damaged(header.path, "its header has changed")

    def tensor(self, shard: str, name: str) -> Checked:
        whole = self._shards[shard].tensors[name]
        sums = self._records.get(shard, {}).get("tensors", {}).get(name, "")
        return Checked(whole.path, whole.offset, whole.spec, self, shard, name, whole, sums)

    def check_whole(self, shard: str) -> None:
        """Once per shard. The next is hashed meanwhile, since readers go layer by layer."""
        at = self._order.index(shard)
        for name in self._order[at : at + 2]:
            if name not in self._failures:
                self._failures[name] = self._worker.submit(self._shards[name].fails_checksum)
        if self._failures[shard].result():
            raise damaged(self._shards[shard].path, "its checksum does not match its data")

    @contextlib.contextmanager
    def checking(self, tensor: Checked) -> Iterator[None]:
        """Check a tensor that is not wanted, on another core, while the block runs."""
        checked = self._worker.submit(tensor.check)
        yield
        checked.result()


@dataclass(frozen=True)
class Checked(Stored):
    """A part for which the index has no sum is read only once its whole shard has passed."""

    guard: Guard
    shard: str
    name: str
    whole: Stored
    sums: str  # as the index has them

    @property
    def _recorded(self) -> str | None:
        if self.offset != self.whole.offset or not self.spec.nbytes:
            return None
        sums = self.sums.split()
        ranks, rest = divmod(self.spec.nbytes * len(sums), self.whole.spec.nbytes)
        return sums[ranks - 1] if ranks and not rest else None

    def read(self, allocate: Allocate = np.empty, digest: Hash | None = None) -> np.ndarray:
        if self._recorded and digest is None:
            array = super().read(allocate, found := Sum())
            self._compare(found)
            return array
        if self.spec.nbytes:
            self.guard.check_whole(self.shard)
        return super().read(allocate, digest)

    def check(self) -> None:
        if self._recorded:
            self.scan(found := Sum())
            self._compare(found)

    def _compare(self, found: Sum) -> None:
        if found.hexdigest() != self._recorded:
            raise damaged(self.path, f"{self.name} has changed")
