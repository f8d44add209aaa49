"""Planes: Hadamard-rotated buckets of 64 weights, in ranks of two bits. See `docs/format.md`.

A column's depth is the bits that it keeps of each weight. In Planes all have the same, and in
Fitted each has its own. `Rotated` is what the two share.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from effort.formats.base import Described, Format, check_count
from effort.io.arrays import F32, U8, Spec, Tensors

MAX_DEPTH = 8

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


class Rank(NamedTuple):
    """Where a rank lies in the tensor `planes`, counted in half rows: one bit of each weight.

    The first `rows` stored columns have a whole row each, from `start` on. The next `halves`
    columns have a half row each, from `halves_start` on.
    """

    start: int
    rows: int
    halves: int

    @classmethod
    def of(cls, counts: Sequence[int], rank: int) -> Rank:
        """For a matrix with `counts[d]` columns of depth `d`."""
        start = sum(min(depth, 2 * rank) * count for depth, count in enumerate(counts))
        return cls(start, sum(counts[2 * rank + 2 :]), counts[2 * rank + 1])

    @property
    def halves_start(self) -> int:
        return self.start + 2 * self.rows

    @property
    def stop(self) -> int:
        return self.halves_start + self.halves


class Columns(NamedTuple):
    """A matrix's stored columns, the deepest first."""

    inputs: np.ndarray  # the input that each multiplies
    depths: np.ndarray  # the bits of it that are loaded

    def rank(self, rank: int) -> Rank:
        return Rank.of(np.bincount(self.depths, minlength=MAX_DEPTH + 1).tolist(), rank)


@dataclass(frozen=True)
class Rotated(Format):
    """Each rank is two more bits of the rotated weights."""

    size = 64
    all_ranks = 4
    row_parts = ("planes",)
    any_family = True
    head_effort_bonus = 0.25

    row_bits: ClassVar[int]  # the bits of each weight in one row of the tensor `planes`

    def stored(self, tensors: Tensors) -> Columns:
        raise NotImplementedError

    def norms(self, tensors: Tensors) -> np.ndarray:
        """The size of each stored column, which times its input is its score."""
        return norms_of(tensors["scales"])

    def _runs(self, planes: np.ndarray) -> list[np.ndarray]:
        """Views of the tensor `planes`, each with a row for a column and every bucket in order."""
        return [planes]

    def head_ranks(self, ranks: int) -> int:
        """With no more than the layers, the head alone would lose more than all of them."""
        return min(max(ranks + 1, 3), self.all_ranks)

    def band(self, tensors: Tensors, start: int, stop: int) -> Tensors:
        first, last = start // self.size, -(-stop // self.size)
        planes, scales = tensors["planes"], tensors["scales"]
        cut = np.empty((len(planes), (last - first) * self.row_bits * self.size // 8), U8)
        for rows, whole in zip(self._runs(cut), self._runs(planes), strict=True):
            rows[:] = whole[:, first * whole.shape[1] // scales.shape[1] :][:, : rows.shape[1]]
        scales = np.ascontiguousarray(scales[:, first:last])
        return tensors | {"planes": cut, "scales": scales, "gains": tensors["gains"][start:stop]}

    def join(self, whole: Tensors, band: Tensors, first_output: int) -> None:
        first, count = first_output // self.size, band["scales"].shape[1]
        whole["scales"][:, first : first + count] = band["scales"]
        for into, rows in zip(self._runs(whole["planes"]), self._runs(band["planes"]), strict=True):
            start = first * rows.shape[1] // count
            into[:, start : start + rows.shape[1]] = rows  # one step: a spool can only be assigned

    def _summed_scales(self, tensors: Tensors, power: int) -> np.ndarray:
        """For each stored column, the sum of this power of its weights' scales, gains undone."""
        factors = OUTPUT_FACTORS[tensors["gains"]].astype(np.float64) ** power
        by_bucket = np.add.reduceat(factors, np.arange(0, len(factors), self.size))
        return (SCALES**power)[tensors["scales"]] @ by_bucket

    def estimated_loss(self, tensors: Tensors, squared_weights: float) -> float:
        """A rotated weight lies anywhere in its last cell: an error of its width / sqrt(12)."""
        cells = 2 / 2.0 ** self.stored(tensors).depths
        return float(self._summed_scales(tensors, 2) @ cells**2) / 12

    def magnitude_by_rank(self, tensors: Tensors, inputs: int) -> np.ndarray:
        """Two bits stand for a half or one and a half steps."""
        scales, depths = self._summed_scales(tensors, 1), self.stored(tensors).depths
        reached = (depths > 2 * rank for rank in range(self.loaded_ranks(tensors, inputs)))
        means = np.array([scales @ its / max(its.sum(), 1) for its in reached])
        return means / len(tensors["gains"]) / 2 / 4.0 ** np.arange(len(means))


@dataclass(frozen=True)
class Planes(Rotated):
    """Every column has `ranks` rows of two bits per weight: 1 to 4."""

    name = "Planes"
    version = 2
    revision = 1
    row_bits = 2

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

    def stored(self, tensors: Tensors) -> Columns:
        inputs = len(tensors["norms"])
        return Columns(np.arange(inputs), np.full(inputs, 2 * len(tensors["planes"]) // inputs, U8))

    def norms(self, tensors: Tensors) -> np.ndarray:
        """They are in the file. Those of a band stay the whole columns'."""
        return tensors["norms"]

    def for_head(self) -> Planes:
        return Planes(self.head_ranks(self.ranks))

    def join(self, whole: Tensors, band: Tensors, first_output: int) -> None:
        super().join(whole, band, first_output)
        whole["gains"][first_output:][: len(band["gains"])] = band["gains"]

    def finish(self, whole: Tensors) -> None:
        whole["norms"][:] = norms_of(whole["scales"])
