"""Q8: bytes in buckets of 8, each a sign, a four-bit code and a position."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from effort.errors import EffortError
from effort.formats.base import check_count
from effort.formats.ordered import Ordered
from effort.io.arrays import F32, U8, U16, Spec, Tensors

MAX_OUTLIERS = 8
_BUCKETS_PER_OUTLIER = 32  # by default, so that outliers add at most a bit per weight
_LEAST_OUTLIERS = 2


@dataclass(frozen=True)
class Q8(Ordered):
    """The original engine's 8-bit format.

    `ranges` is "row" or "slice". `outliers` is the count kept for each bucket row, 0 to 8.
    """

    name = "Q8"
    revision = 1
    size = all_ranks = 8
    row_parts = ("buckets", "bucket.stats", "outliers")

    ranges: str = "row"
    outliers: int | None = None

    def __post_init__(self) -> None:
        if self.ranges not in ("row", "slice"):
            raise EffortError(f"Q8 ranges are 'row' or 'slice', not {self.ranges!r:.40}")
        if self.outliers is not None:
            count = check_count(self.outliers, 0, MAX_OUTLIERS, "the outliers per row")
            object.__setattr__(self, "outliers", count)

    @classmethod
    def of_version_1(cls, tensors: Mapping[str, Spec | np.ndarray]) -> Q8 | None:
        if not tensors.keys() >= set(cls.row_parts) or tensors["buckets"].dtype != U8:
            return None
        words = tensors["outliers"].shape[-1:] or (0,)
        return cls("slice" if "sliceStats" in tensors else "row", words[0] // 2)

    def outlier_count(self, outputs: int) -> int:
        """`K`: the pairs stored for each bucket row, used or not."""
        if self.outliers is not None:
            return self.outliers
        if self.ranges == "slice":
            return MAX_OUTLIERS
        by_length = outputs // self.size // _BUCKETS_PER_OUTLIER
        return min(max(by_length, _LEAST_OUTLIERS), MAX_OUTLIERS)

    def specs(self, outputs: int, inputs: int) -> dict[str, Spec]:
        rows = self.size * inputs
        specs = {
            "buckets": Spec(U8, (rows, outputs // self.size)),
            "bucket.stats": self._stats_spec(inputs),
            "outliers": Spec(U16, (rows, 2 * self.outlier_count(outputs))),
            "probes": self._probes_spec(inputs),
        }
        if self.ranges == "slice":
            specs["sliceStats"] = Spec(F32, (self.size, 2))
        return specs

    def estimated_loss(self, tensors: Tensors, squared_weights: float) -> float:
        """A weight lies anywhere in its cell: an error of step / sqrt(12)."""
        steps = tensors["bucket.stats"][:, 1].astype(np.float64)
        coded = tensors["buckets"].shape[1] - tensors["outliers"].shape[1] // 2
        return float(np.square(steps).sum()) / 12 * max(coded, 1)
