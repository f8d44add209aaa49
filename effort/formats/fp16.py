"""FP16: halves in buckets of 16, each with its position in its four lowest bits."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from effort.formats.ordered import Ordered
from effort.io.arrays import F16, Spec, Tensors

# The four lowest bits are noise: over the binades, about this share of a weight.
_POSITION_NOISE = 0.0047


@dataclass(frozen=True)
class FP16(Ordered):
    """The original engine's 16-bit format."""

    name = "FP16"
    revision = 1
    size = all_ranks = 16
    row_parts = ("buckets", "bucket.stats")
    core_by_default = True  # the original engine needs the dense attention copies

    @classmethod
    def of_version_1(cls, tensors: Mapping[str, Spec | np.ndarray]) -> FP16 | None:
        has_parts = tensors.keys() >= set(cls.row_parts)
        return cls() if has_parts and tensors["buckets"].dtype == F16 else None

    def specs(self, outputs: int, inputs: int) -> dict[str, Spec]:
        return {
            "buckets": Spec(F16, (self.size * inputs, outputs // self.size)),
            "bucket.stats": self._stats_spec(inputs),
            "probes": self._probes_spec(inputs),
        }

    def estimated_loss(self, tensors: Tensors, squared_weights: float) -> float:
        return squared_weights * _POSITION_NOISE**2
