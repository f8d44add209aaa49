"""Planes: each rank is two more bits of every weight. `docs/format.md` defines it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from effort.formats.base import Described, Format, check_count
from effort.io.arrays import F32, U8, Spec, Tensors

_BYTES = np.arange(256)
# What a scale byte stands for: three bits of mantissa and five of exponent, and 0 for byte 0.
SCALES = np.where(_BYTES, np.ldexp(8.0 + _BYTES % 8, _BYTES // 8 - 19), 0).astype(F32)
_INVERSES = np.divide(1, SCALES, where=SCALES > 0, out=np.zeros(256), dtype=np.float64)
RECIPROCALS = (128 * _INVERSES).astype(F32)  # rounded here, so that no encoder divides

# An output is levelled to a mean magnitude of 1 / HEADROOM. Then no rotated weight passes
# MAX_INPUTS * 8 / HEADROOM, which a scale byte can hold.
HEADROOM = 32
OUTPUT_FACTORS = (HEADROOM * _INVERSES).astype(F32)  # by gain byte: what undoes the levelling

# Fixed signs, so that a bucket of equal weights does not rotate into one large value.
SIGN_BITS = 0x9E3779B97F4A7C15
SIGNS = np.array([-1 if SIGN_BITS >> k & 1 else 1 for k in range(64)], F32)

# How many bins each rank's score lies above its column's: factors of 40, 16, 4 and 1.
RANK_OFFSETS = (170, 128, 64, 0)

_COST_OF_RANKS = {
    1: "one rank ruins the answers",
    2: "two ranks answer a little better than 4-bit quantization",
    3: "three ranks answer about as well as 6-bit quantization",
}
_COLUMNS_AT_ONCE = 256  # bounds the memory of `norms_of`


def gain_bytes(sums: np.ndarray, inputs: int) -> np.ndarray:
    """Each output's gain, from the sum of its weights' magnitudes in units of 2^-24."""
    inverse_means = inputs * 2.0**24 / np.maximum(sums, 1).astype(np.float64)
    largest = np.searchsorted(SCALES.astype(np.float64), inverse_means, side="right") - 1
    return np.where(sums > 0, np.maximum(largest, 1), 0).astype(U8)


def norms_of(scales: np.ndarray) -> np.ndarray:
    """The root mean square of each column's scales, summed in fp64 from the first to the last."""
    squares, sums = np.square(SCALES, dtype=np.float64), np.empty(len(scales))
    for start in range(0, len(scales), _COLUMNS_AT_ONCE):
        some = slice(start, start + _COLUMNS_AT_ONCE)
        sums[some] = squares[scales[some]].cumsum(axis=1)[:, -1]
    return np.sqrt(sums / scales.shape[1]).astype(F32)


@dataclass(frozen=True)
class Planes(Format):
    """Rotated buckets of 64 weights, in `ranks` rows of two bits per weight: 1 to 4."""

    name = "Planes"
    version = 2
    revision = 1
    size = 64
    all_ranks = 4
    row_parts = ("planes",)
    any_family = True
    head_effort_bonus = 0.25

    ranks: int = 4

    def __post_init__(self) -> None:
        count = check_count(self.ranks, 1, self.all_ranks, "the ranks of Planes")
        object.__setattr__(self, "ranks", count)

    @property
    def stored_ranks(self) -> int:
        return self.ranks

    def with_ranks(self, ranks: int) -> Planes:
        return Planes(ranks)

    def specs(self, outputs: int, inputs: int) -> dict[str, Spec]:
        buckets = -(-outputs // self.size)
        return {
            "planes": Spec(U8, (self.ranks * inputs, buckets * self.size // 4)),
            "norms": Spec(F32, (inputs,)),
            "scales": Spec(U8, (inputs, buckets)),
            "gains": Spec(U8, (outputs,)),
        }

    @classmethod
    def recognize(cls, tensors: Mapping[str, np.ndarray]) -> Described | None:
        if not tensors.keys() >= {"planes", "norms", "scales", "gains"}:
            return None
        inputs = len(tensors["norms"])
        return Described(
            cls(len(tensors["planes"]) // max(inputs, 1)), len(tensors["gains"]), inputs
        )

    def cost_of_ranks(self, ranks: int) -> str | None:
        return _COST_OF_RANKS.get(ranks)

    def _mean_squared_scale(self, tensors: Tensors) -> np.ndarray:
        """For each output, in the units of the weights."""
        by_bucket = np.square(SCALES, dtype=np.float64)[tensors["scales"]].mean(axis=0)
        factors = OUTPUT_FACTORS[tensors["gains"]].astype(np.float64)
        return by_bucket.repeat(self.size)[: len(factors)] * factors**2

    def estimated_loss(self, tensors: Tensors, squared_weights: float) -> float:
        """A rotated weight lies anywhere in its last cell: an error of its width / sqrt(12)."""
        inputs = len(tensors["norms"])
        cell = 2 / 4 ** (len(tensors["planes"]) // inputs)
        return float(self._mean_squared_scale(tensors).sum()) * inputs * cell**2 / 12

    def magnitude_by_rank(self, tensors: Tensors, inputs: int) -> np.ndarray:
        """A field stands for a half or one and a half steps."""
        scale = np.sqrt(self._mean_squared_scale(tensors)).mean()
        return scale / 2 / 4.0 ** np.arange(len(tensors["planes"]) // inputs)

    def for_head(self) -> Planes:
        return Planes(self.head_ranks(self.ranks))

    def head_ranks(self, ranks: int) -> int:
        """With no more than the layers, the head alone would lose more than all of them."""
        return min(max(ranks + 1, 3), self.all_ranks)

    def band(self, tensors: Tensors, start: int, stop: int) -> Tensors:
        """The norms stay those of the whole columns."""
        first, last = start // self.size, -(-stop // self.size)
        return tensors | {
            "planes": tensors["planes"][:, first * self.size // 4 : last * self.size // 4],
            "scales": tensors["scales"][:, first:last],
            "gains": tensors["gains"][start:stop],
        }

    def join(self, whole: Tensors, band: Tensors, first_output: int) -> None:
        for part, outputs_per_item in (("planes", 4), ("scales", self.size), ("gains", 1)):
            start = first_output // outputs_per_item
            whole[part][..., start : start + band[part].shape[-1]] = band[part]

    def finish(self, whole: Tensors) -> None:
        whole["norms"][:] = norms_of(whole["scales"])
