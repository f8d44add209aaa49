"""What FP16 and Q8 are: bucket sizes, and the shapes and types of a matrix's tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from effort.errors import EffortError
from effort.io.arrays import F16, F32, U8, U16, Spec, Tensors

FORMAT_VERSION = 1
# Raised whenever the same weights and settings would give other bytes, so that a resumed
# conversion never mixes two encoders.
ENCODER_REVISION = 1

MAX_OUTPUTS = 65_536  # an outlier's index has 16 bits
MAX_INPUTS = 131_072
MAX_WEIGHTS = 2**31 - 1  # MLX counts elements and threads in int32
MAX_OUTLIERS = 8
MAX_PROBES = 4096
INFINITY = 0x7C00  # a half whose magnitude bits reach this is not finite


@dataclass(frozen=True)
class Format:
    """What the formats share. `size` is the count of weights in a bucket, and so of ranks."""

    name: ClassVar[str]
    size: ClassVar[int]
    core_by_default: ClassVar[bool]

    def specs(self, outputs: int, inputs: int) -> dict[str, Spec]:
        """The tensors of an `[outputs, inputs]` matrix, in the order they are stored."""
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """The choices that change the bytes, as the index records them."""
        return {"format": self.name}

    def check_shape(self, outputs: int, inputs: int, tensor: str = "the matrix") -> None:
        if outputs % self.size:
            need = f"a row count that is a multiple of {self.size}"
        elif not 0 < outputs <= MAX_OUTPUTS:
            need = f"{self.size} to {MAX_OUTPUTS} rows"
        elif not 0 < inputs <= MAX_INPUTS:
            need = f"1 to {MAX_INPUTS} columns"
        elif outputs * inputs > MAX_WEIGHTS:
            need = f"at most {MAX_WEIGHTS} weights in a matrix"
        else:
            return
        raise EffortError(f"{tensor} is {outputs} x {inputs}, and {self.name} needs {need}")


@dataclass(frozen=True)
class FP16(Format):
    """Halves in buckets of 16, each with its position in its four lowest bits."""

    name = "FP16"
    size = 16
    core_by_default = True  # the original engine needs the dense attention copies

    def specs(self, outputs: int, inputs: int) -> dict[str, Spec]:
        rows = self.size * inputs
        return {
            "buckets": Spec(F16, (rows, outputs // self.size)),
            "bucket.stats": Spec(F16, (rows, 4)),
            "probes": Spec(F16, (min(inputs, MAX_PROBES),)),
        }


@dataclass(frozen=True)
class Q8(Format):
    """Bytes in buckets of 8: a sign, a four-bit code and a position.

    `ranges` is "row" or "slice". `outliers` is the count kept for each bucket row, 0 to 8.
    """

    name = "Q8"
    size = 8
    core_by_default = False

    ranges: str = "row"
    outliers: int | None = None

    def __post_init__(self) -> None:
        if self.ranges not in ("row", "slice"):
            raise EffortError(f"Q8 ranges are 'row' or 'slice', not {self.ranges!r}")
        if self.outliers is not None and self.outliers not in range(MAX_OUTLIERS + 1):
            raise EffortError(f"a row has 0 to {MAX_OUTLIERS} outliers, not {self.outliers}")

    def outlier_count(self, outputs: int) -> int:
        """`K`: the pairs stored for each bucket row, used or not."""
        if self.outliers is not None:
            return self.outliers
        if self.ranges == "slice":
            return MAX_OUTLIERS
        return min(max(outputs // self.size // 32, 2), MAX_OUTLIERS)

    def specs(self, outputs: int, inputs: int) -> dict[str, Spec]:
        rows = self.size * inputs
        specs = {
            "buckets": Spec(U8, (rows, outputs // self.size)),
            "bucket.stats": Spec(F16, (rows, 4)),
            "outliers": Spec(U16, (rows, 2 * self.outlier_count(outputs))),
            "probes": Spec(F16, (min(inputs, MAX_PROBES),)),
        }
        if self.ranges == "slice":
            specs["sliceStats"] = Spec(F32, (self.size, 2))
        return specs

    def settings(self) -> dict[str, Any]:
        return {"format": self.name, "ranges": self.ranges, "outliers": self.outliers}


def format_of(tensors: Mapping[str, Any]) -> Format:
    """The format of one matrix's tensors, given as arrays or as specs."""
    if tensors["buckets"].dtype != U8:
        return FP16()
    pairs = tensors["outliers"].shape[-1] // 2
    return Q8("slice" if "sliceStats" in tensors else "row", pairs)


def probe_coordinates(outputs: int, inputs: int) -> tuple[np.ndarray, np.ndarray]:
    """The row and the column of the weight behind each probe."""
    j = np.arange(min(inputs, MAX_PROBES))
    if inputs >= MAX_PROBES and MAX_PROBES % outputs == 0:
        row, offset = np.divmod(j, MAX_PROBES // outputs)
        return row, (row + offset) % inputs
    return j % outputs, j


@dataclass(frozen=True, eq=False)
class Matrix:
    """A bucketed matrix in memory. Its tensors may hold only the first ranks."""

    tensors: Tensors
    inputs: int

    @classmethod
    def whole(cls, tensors: Tensors) -> Matrix:
        """The matrix whose tensors hold every rank, as an encoder returns them."""
        return cls(tensors, len(tensors["buckets"]) // format_of(tensors).size)

    @property
    def format(self) -> Format:
        return format_of(self.tensors)

    @property
    def outputs(self) -> int:
        return self.tensors["buckets"].shape[1] * self.format.size

    @property
    def ranks(self) -> int:
        return len(self.tensors["buckets"]) // self.inputs
