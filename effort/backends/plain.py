"""The NumPy reference, as a back end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from effort import reference
from effort.backends import Matmul, one_by_one
from effort.formats import Format, Matrix
from effort.io.arrays import Allocate, Tensors

if TYPE_CHECKING:
    import mlx.core as mx


class ReferenceEncoder:
    name = "reference"

    def encode(self, weights: np.ndarray, fmt: Format, allocate: Allocate = np.empty) -> Tensors:
        return reference.encode(weights, fmt)

    def to_half(self, weights: np.ndarray, allocate: Allocate = np.empty) -> np.ndarray:
        return reference.to_half(weights)


class ReferenceMultiplier:
    name = "reference"
    together = staticmethod(one_by_one)

    def place(self, matrices: Sequence[Matrix]) -> Matmul:
        import mlx.core as mx

        def product(
            x: mx.array, experts: mx.array | None, effort: float
        ) -> tuple[mx.array, mx.array]:
            chosen = np.zeros(len(x), int) if experts is None else np.asarray(experts)
            pairs = [(matrices[e], v) for e, v in zip(chosen, np.asarray(x), strict=True)]
            y = np.stack([reference.bucket_mul(m, v, effort) for m, v in pairs])
            return mx.array(y), mx.array([reference.rows_read(*p, effort) for p in pairs])

        return product
