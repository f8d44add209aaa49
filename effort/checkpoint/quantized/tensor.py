"""A quantized tensor that reads as the fp16 values which it stands for."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from effort.io.arrays import F16, F32, U16, Allocate, Shape, Spec
from effort.io.tensorfile import Digest, Stored, as_bytes

_BAND = 1 << 20  # values decoded at once: they are still in the cache when they are hashed


# The one-byte floats that scales are stored in, as tables of their 256 values.
_CODES = np.arange(256, dtype=U16)
E8M0 = np.append(np.exp2(np.arange(-127.0, 128.0)), np.nan).astype(F32)  # powers of two
E4M3 = (_CODES >> 7 << 15 | (_CODES & 0x7F) << 7).view(F16).astype(F32) * 2**8
E4M3[[0x7F, 0xFF]] = np.nan


class Packing(Protocol):
    """How a container stores a matrix, or a stack of them as one tall matrix."""

    @property
    def name(self) -> str:
        """As its users know it, where the container has several kinds."""

    @property
    def columns(self) -> int: ...

    @property
    def parts(self) -> tuple[Stored, ...]:
        """Codes, scales and the like."""

    def decode(self, first_row: int, out: np.ndarray) -> None: ...


@dataclass(frozen=True)
class Quantized:
    """The twin of `tensorfile.Stored`. `first` counts values from the packing's start."""

    packing: Packing
    spec: Spec
    bits: float  # stored for each value
    first: int = 0

    @staticmethod
    def of(packing: Packing, shape: Shape) -> Quantized:
        stored = sum(part.spec.nbytes for part in packing.parts)
        return Quantized(packing, Spec(F16, shape), 8 * stored / max(math.prod(shape), 1))

    def rows(self, start: int, stop: int) -> Quantized:
        count, *rest = self.spec.shape
        kept = Spec(F16, (min(stop, count) - start, *rest))
        return replace(self, spec=kept, first=self.first + start * math.prod(rest))

    def reshaped(self, shape: Shape) -> Quantized:
        return replace(self, spec=Spec(F16, shape))

    def read(self, allocate: Allocate = np.empty, digest: Digest | None = None) -> np.ndarray:
        array = allocate(self.spec.shape, F16)
        flat, columns = array.reshape(-1), self.packing.columns
        step = max(_BAND // columns, 1) * columns
        for start in range(0, flat.size, step):
            band = flat[start : start + step]
            row, skipped = divmod(self.first + start, columns)
            if skipped or band.size % columns:  # a reshaped tensor can be cut inside a row
                whole = np.empty((-(-(skipped + band.size) // columns), columns), F16)
                self.packing.decode(row, whole)
                band[:] = whole.reshape(-1)[skipped : skipped + band.size]
            else:
                self.packing.decode(row, band.reshape(-1, columns))
            if digest is not None:
                digest.update(as_bytes(band).data)
        return array


def read_rows(stored: Stored, first: int, count: int) -> np.ndarray:
    """Of a tensor seen as a matrix, all its axes but the last being one."""
    return stored.reshaped(flat_shape(stored.spec.shape)).rows(first, first + count).read()


def flat_shape(shape: Shape) -> Shape:
    return math.prod(shape[:-1]), shape[-1]
