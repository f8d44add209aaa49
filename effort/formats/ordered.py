"""What FP16 and Q8, the original engine's formats, share: each bucket is sorted by magnitude."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from effort.errors import EffortError
from effort.formats.base import Described, Format
from effort.io.arrays import F16, Spec, Tensors

MAX_OUTPUTS = 65_536  # an outlier's index has 16 bits
MAX_PROBES = 4096


@dataclass(frozen=True)
class Ordered(Format):
    """Rank `r` holds the `r`-th largest weight of each bucket."""

    version = 1
    max_outputs = MAX_OUTPUTS

    @classmethod
    def of_version_1(cls, tensors: Mapping[str, Spec | np.ndarray]) -> Ordered | None:
        """The format of tensors that nothing describes, as in the first release's indexes."""
        raise NotImplementedError

    @classmethod
    def recognize(cls, tensors: Mapping[str, np.ndarray]) -> Described | None:
        fmt = cls.of_version_1(tensors)
        if fmt is None:
            return None
        return Described(fmt, tensors["buckets"].shape[1] * fmt.size, fmt._inputs(tensors))

    def _inputs(self, tensors: Mapping[str, np.ndarray]) -> int:
        """The probes count the inputs, up to their limit. Past it, only all the ranks can tell."""
        probes = len(tensors["probes"]) if "probes" in tensors else 0
        if 0 < probes < MAX_PROBES:
            return probes
        means = tensors["bucket.stats"][:, 3].astype(np.float32)
        if len(means) % self.size == 0 and len(means) >= self.size * max(probes, 1):
            by_rank = means.reshape(self.size, -1)
            # A column's means fall from rank to rank, but for the noise of the position bits.
            if (by_rank[1:] <= by_rank[:-1] * 1.04 + 2.0**-20).all():
                return by_rank.shape[1]
        raise EffortError(
            f"these {self.name} tensors hold only some ranks, and do not say of how many inputs: "
            "pass the matrix that load_matrix returned"
        )

    def _unmet_need(self, outputs: int, inputs: int) -> str | None:
        if outputs % self.size:
            return f"a row count that is a multiple of {self.size}"
        return super()._unmet_need(outputs, inputs)

    def _stats_spec(self, inputs: int) -> Spec:
        return Spec(F16, (self.size * inputs, 4))

    def _probes_spec(self, inputs: int) -> Spec:
        return Spec(F16, (min(inputs, MAX_PROBES),))

    def bytes_read(self, tensors: Tensors) -> tuple[int, int]:
        """The rows are chosen from the stats, so those are read whole."""
        chosen = (tensors[part][0].nbytes for part in self.row_parts if part != "bucket.stats")
        return sum(chosen), tensors["bucket.stats"].nbytes

    def magnitude_by_rank(self, tensors: Tensors, inputs: int) -> np.ndarray:
        return tensors["bucket.stats"][:, 3].reshape(-1, inputs).mean(axis=1, dtype=np.float64)


def probe_coordinates(outputs: int, inputs: int) -> tuple[np.ndarray, np.ndarray]:
    """The row and the column of the weight behind each probe."""
    j = np.arange(min(inputs, MAX_PROBES))
    if inputs >= MAX_PROBES and MAX_PROBES % outputs == 0:
        row, offset = np.divmod(j, MAX_PROBES // outputs)
        return row, (row + offset) % inputs
    return j % outputs, j
