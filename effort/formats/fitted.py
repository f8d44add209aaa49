"""Fitted: Planes whose columns each have a depth of 0 to 8 bits. `docs/format.md` defines it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from effort.errors import EffortError
from effort.formats.base import MAX_INPUTS, Described, check_count
from effort.formats.planes import MAX_DEPTH, Columns, Planes, Rank, Rotated
from effort.io.arrays import U8, Spec, Tensors

HALF_ROW_BYTES = Rotated.size // 8  # for each bucket

# The mean squared error of a Gaussian bucket at each depth, under its best scale, over its own.
ERROR_AT_DEPTH = np.array([1, 0.364, 0.115, 0.0336, 0.0092, 0.00236, 0.00061, 0.00015, 0.000038])

SCALES_TRIED = 12  # by a fit, for each bucket: from the one above its largest value, downward

_FIELD_SHIFTS = np.array([0, 2, 4, 6], U8)


@dataclass(frozen=True)
class Fitted(Rotated):
    """`columns[d]` counts a matrix's columns of depth `d`.

    The counts only give the tensors' shapes. They are left out of comparisons, so that experts of
    different depths count as one format and run together.
    """

    name = "Fitted"
    version = 3
    revision = 1
    row_bits = 1
    calibrated = True

    columns: tuple[int, ...] = field(default=(0,) * (MAX_DEPTH + 1), compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.columns, list | tuple) or len(self.columns) != MAX_DEPTH + 1:
            raise EffortError(f"Fitted needs a count of columns for each depth to {MAX_DEPTH}")
        counts = tuple(check_count(n, 0, MAX_INPUTS, "a count of columns") for n in self.columns)
        object.__setattr__(self, "columns", counts)

    @classmethod
    def of_depths(cls, depths: np.ndarray) -> Fitted:
        return cls(tuple(np.bincount(depths, minlength=MAX_DEPTH + 1).tolist()))

    def settings(self) -> dict[str, Any]:
        return {"format": self.name, "columns": list(self.columns)}

    @property
    def stored_columns(self) -> int:
        return sum(self.columns[1:])

    @property
    def bits(self) -> int:
        """The sum of the depths."""
        return sum(depth * count for depth, count in enumerate(self.columns))

    @property
    def stored_ranks(self) -> int:
        deepest = max((depth for depth, count in enumerate(self.columns) if count), default=0)
        return max(-(-deepest // 2), 1)

    def rank(self, rank: int) -> Rank:
        return Rank.of(self.columns, rank)

    def prefix_length(self, ranks: int, inputs: int) -> int:
        return self.rank(ranks - 1).stop

    def with_ranks(self, ranks: int) -> Fitted:
        depths = np.arange(MAX_DEPTH + 1).repeat(self.columns)
        return Fitted.of_depths(np.minimum(depths, 2 * ranks))

    def stored_with_ranks(self, tensors: Tensors, ranks: int) -> Tensors:
        """Columns that now have the same depth must go back into the order of their inputs."""
        if ranks >= self.stored_ranks:
            return tensors
        return pack(*unpack(tensors), np.minimum(tensors["depths"], 2 * ranks), tensors["gains"])

    def all_rows(self, inputs: int) -> int:
        return self.bits

    def row_sizes(self, tensors: Tensors, ranks: int, inputs: int) -> np.ndarray:
        return (tensors["depths"].astype(np.int64) - 2 * np.arange(ranks)[:, None]).clip(0, 2)

    def specs(self, outputs: int, inputs: int) -> dict[str, Spec]:
        buckets = -(-outputs // self.size)
        return {
            "planes": Spec(U8, (self.bits, buckets * HALF_ROW_BYTES)),
            "depths": Spec(U8, (inputs,)),
            "scales": Spec(U8, (self.stored_columns, buckets)),
            "gains": Spec(U8, (outputs,)),
        }

    @classmethod
    def recognize(cls, tensors: Mapping[str, np.ndarray]) -> Described | None:
        if not tensors.keys() >= {"planes", "depths", "scales", "gains"}:
            return None
        depths = tensors["depths"]
        if depths.dtype != U8 or depths.ndim != 1:
            return None
        return Described(cls.of_depths(depths), len(tensors["gains"]), len(depths))

    def check_tensors(self, tensors: Tensors, name: str = "the matrix") -> None:
        if tuple(np.bincount(tensors["depths"], minlength=MAX_DEPTH + 1)) != self.columns:
            raise EffortError(f"{name} is damaged: its depths are not those that its index counts")

    def cost_of_ranks(self, ranks: int) -> str | None:
        if ranks == 1:
            return Planes().cost_of_ranks(1)
        return "fitting again, with --memory auto, answers better"

    def for_head(self) -> Fitted:
        return self

    def stored(self, tensors: Tensors) -> Columns:
        depths = tensors["depths"]
        order, ranks = stored_order(depths), self.loaded_ranks(tensors, len(depths))
        return Columns(order, np.minimum(depths[order], 2 * ranks))

    def _runs(self, planes: np.ndarray) -> list[np.ndarray]:
        loaded = [r for r in map(self.rank, range(self.all_ranks)) if r.stop <= len(planes)]
        return [rows_of(planes, rank) for rank in loaded for rows_of in (whole_rows, half_rows)]

    def estimated_loss(self, tensors: Tensors, squared_weights: float) -> float:
        """Rounding and dropped columns. Only the source can show what error feedback moved."""
        dropped = squared_weights * self.columns[0] / max(self.stored_columns, 1)
        return super().estimated_loss(tensors, squared_weights) + dropped


def refuse_encoding(*_: Any) -> NoReturn:
    """Stands where another format has an encoder."""
    raise EffortError("Fitted matrices come from a model's inputs: convert with --bits or --memory")


def stored_order(depths: np.ndarray) -> np.ndarray:
    """The input that each stored column belongs to. Those of depth 0 are left out."""
    return np.argsort(MAX_DEPTH - depths, kind="stable")[: np.count_nonzero(depths)]


def whole_rows(planes: np.ndarray, rank: Rank) -> np.ndarray:
    """A view of a rank's rows, `[rank.rows, 16 * n]`, each as in Planes."""
    return planes[rank.start : rank.halves_start].reshape(rank.rows, 2 * planes.shape[1])


def half_rows(planes: np.ndarray, rank: Rank) -> np.ndarray:
    """A view of a rank's half rows, `[rank.halves, 8 * n]`."""
    return planes[rank.halves_start : rank.stop]


def pack(codes: np.ndarray, scales: np.ndarray, depths: np.ndarray, gains: np.ndarray) -> Tensors:
    """The tensors for U8 `codes[in, 64 * n]` and `scales[in, n]`, both in input order.

    A code's first bit is its byte's highest, and the bits past its column's depth are dropped.
    """
    fmt, order = Fitted.of_depths(depths), stored_order(depths)
    planes = np.empty((fmt.bits, codes.shape[1] // 8), U8)
    for r in range(fmt.all_ranks):
        rank = fmt.rank(r)
        # Four codes at once, as the bytes of a word: the product gathers their fields at its top.
        fields = codes[order[: rank.rows]].view("<u4") >> (6 - 2 * r) & 0x03030303
        whole_rows(planes, rank)[:] = fields * 0x01041040 >> 24
        bits = codes[order[rank.rows : rank.rows + rank.halves]] >> (7 - 2 * r) & 1
        half_rows(planes, rank)[:] = np.packbits(bits, axis=1, bitorder="little")
    return {"planes": planes, "depths": depths.astype(U8), "scales": scales[order], "gains": gains}


def unpack(tensors: Tensors) -> tuple[np.ndarray, np.ndarray]:
    """The codes and the scales that `pack` took, with zeros for what is not stored or loaded."""
    planes, depths = tensors["planes"], tensors["depths"]
    fmt, order = Fitted.of_depths(depths), stored_order(depths)
    codes = np.zeros((len(depths), 8 * planes.shape[1]), U8)
    for r in range(fmt.loaded_ranks(tensors, len(depths))):
        rank = fmt.rank(r)
        fields = whole_rows(planes, rank)[..., None] >> _FIELD_SHIFTS & 3
        codes[order[: rank.rows]] |= fields.reshape(rank.rows, codes.shape[1]) << (6 - 2 * r)
        bits = np.unpackbits(half_rows(planes, rank), axis=1, bitorder="little")
        codes[order[rank.rows : rank.rows + rank.halves]] |= bits << (7 - 2 * r)
    scales = np.zeros((len(depths), tensors["scales"].shape[1]), U8)
    scales[order] = tensors["scales"]
    return codes, scales
