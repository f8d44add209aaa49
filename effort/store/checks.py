"""Tensors that check what they read against the index's checksums."""

from __future__ import annotations

import functools
from collections.abc import Mapping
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
    """An index's record of a shard."""
    own = {key: header.metadata[key] for key in ("checksum", "source") if key in header.metadata}
    tensors = {name: " ".join(sums) for name, sums in header.sums.items()}
    return own | {"header": Sum(header.raw).hexdigest(), "tensors": tensors}


class Guard:
    """Checks a shard's header against the index's record now, and its tensors as they are read."""

    def __init__(self, header: Header, record: Mapping[str, Any]) -> None:
        self._header, self._sums = header, record.get("tensors", {})
        if record.get("header") not in (None, Sum(header.raw).hexdigest()):
            raise damaged(header.path, "its header has changed")

    def tensor(self, name: str) -> Checked:
        whole, sums = self._header.tensors[name], self._sums.get(name, "")
        return Checked(whole.path, whole.offset, whole.spec, self, name, whole, sums)

    @functools.cached_property
    def fails_checksum(self) -> bool:
        return self._header.fails_checksum()


@dataclass(frozen=True)
class Checked(Stored):
    """A tensor, or rows of one. If the index has no sum of them, the whole shard is checked."""

    guard: Guard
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
        if self.spec.nbytes and self.guard.fails_checksum:
            raise damaged(self.path, "its checksum does not match its data")
        return super().read(allocate, digest)

    def check(self) -> None:
        if self._recorded:
            self.scan(found := Sum())
            self._compare(found)

    def _compare(self, found: Sum) -> None:
        if found.hexdigest() != self._recorded:
            raise damaged(self.path, f"{self.name} has changed")
