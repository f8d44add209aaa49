"""The heavy steps of a fit: in NumPy, and with the CPU's kernels. `metal.py` has the GPU's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from scipy.linalg import blas, hadamard, lapack

from effort.backends import Encoder
from effort.backends.cpu.encoder import CpuEncoder
from effort.backends.cpu.fitting import bands, code, gram, groups, products
from effort.backends.cpu.fitting.carry import Carrier
from effort.backends.cpu.multiplier import CpuMultiplier
from effort.backends.cpu.workspace import Workspace
from effort.formats import Fitted, Matrix, Planes, fitted
from effort.formats.fitted import stored_order
from effort.formats.planes import SIGNS
from effort.io.arrays import F32, Tensors, to_float32
from effort.quantize import ldlq
from effort.quantize.arrays import Array, sums_of_squares
from effort.reference import fitting as reference
from effort.reference import groups as reference_groups

Multiply = Callable[[Array], Array]  # from fp32 `x[T, in]` to `x @ W.T`

BUCKET = Fitted.size
ROTATION = (SIGNS[:, None] * hadamard(BUCKET) / 8).astype(F32)


class Narrowed(NamedTuple):
    """Some tokens' inputs to a matrix, in a quarter of the memory of fp32.

    Rounding adds to a Hessian's diagonal only, and far less than the damping does.
    """

    values: Array  # int8 `[tokens / 4, in, 4]`: four tokens lie together, padded with zeros
    steps: Array  # `[in]`: what a value of 1 stands for
    squares: np.ndarray  # `[in]`: the sums over the tokens, before rounding

    def widened(self, order: np.ndarray) -> np.ndarray:
        by_token = self.values[:, order].swapaxes(1, 2).reshape(-1, len(order))
        return by_token * self.steps[order]


class PlainArithmetic:
    """NumPy and BLAS: what the others must agree with."""

    name = "reference"
    device = mx.cpu  # for the rest of the model: attention, norms and activations
    held_bytes = 4  # for each weight that `hold` keeps

    def array(self, x: mx.array) -> Array:
        """The model's activations, as the kind of array that these steps take."""
        return np.asarray(x)

    def hold(self, weights: np.ndarray) -> Multiply:
        matrix = to_float32(weights)
        return lambda x: x @ matrix.T

    def hold_transposed(self, weights: np.ndarray) -> Multiply:
        """For `x @ W`."""
        multiply = self.hold(self.transposed(weights)[:, : len(weights)])
        return lambda x: multiply(np.ascontiguousarray(x))

    def narrow(self, x: np.ndarray, shares: np.ndarray) -> Narrowed:
        """Of `x[tokens, in]`, with each token times its share."""
        x = x * shares[:, None].astype(F32)
        steps = np.abs(x).max(axis=0) / np.float32(127)
        values = np.rint(np.divide(x, steps, out=np.zeros_like(x), where=steps > 1e-30))
        values = np.pad(values.astype(np.int8), ((0, -len(x) % 4), (0, 0)))
        words = np.ascontiguousarray(values.reshape(-1, 4, x.shape[1]).swapaxes(1, 2))
        return Narrowed(words, steps, sums_of_squares(x, 0))

    def gram(self, blocks: Sequence[Narrowed], order: np.ndarray) -> Array:
        """`X.T @ X` for the inputs in `order`. Only its upper triangle counts."""
        out = np.zeros((len(order), len(order)), np.float32)
        for block in blocks:
            blas.ssyrk(1.0, block.widened(order).T, 1.0, out.T, lower=True, overwrite_c=True)
        return out

    def symmetric(self, gram: Array) -> Array:
        upper = np.triu(gram)
        return upper + np.triu(upper, 1).T

    def factor(self, gram: Array, diagonal: np.ndarray) -> tuple[Array, np.ndarray]:
        """`F` and `D`, as `ldlq` has them, of `gram` with this diagonal. `F` takes its place."""
        np.fill_diagonal(gram, diagonal)
        # LAPACK sees the transpose, so its lower factor is left here as an upper one.
        _, failed = lapack.spotrf(gram.T, lower=True, clean=False, overwrite_a=True)
        assert not failed, "damping keeps a Hessian positive definite"
        pivots = gram.diagonal().copy()
        for row, pivot in enumerate(pivots):
            gram[row, row:] /= pivot
        return gram, np.square(pivots, dtype=np.float64)

    def carrier(self, costs: np.ndarray) -> ldlq.Carry:
        """For one band of outputs, under a factor with these costs."""
        return ldlq.carried

    def row_sizes(self, band: np.ndarray) -> tuple[np.ndarray, float]:
        """Each row's mean magnitude, and the greatest magnitude of all: NaN if there is a NaN."""
        strips = (np.abs(strip) for _, strip in _strips(band))
        means, peaks = zip(*((sizes.mean(axis=1), sizes.max()) for sizes in strips), strict=True)
        return np.concatenate(means), float(np.max(peaks))

    def column_energies(self, band: np.ndarray, weighing: np.ndarray) -> np.ndarray:
        """`weighing @ band**2`."""
        weighing = weighing.astype(F32)
        return np.sum([weighing[rows] @ np.square(s) for rows, s in _strips(band)], axis=0)

    def transposed(self, band: np.ndarray) -> Array:
        """As fp32 `[in, 64 * n]`, padded with zeros."""
        out = np.zeros((band.shape[1], len(band) + -len(band) % BUCKET), F32)
        for rows, strip in _strips(band):
            out[:, rows] = strip.T
        return out

    def rotated(self, band: np.ndarray, levels: np.ndarray) -> Array:
        """The same, with each output times its level, and then each bucket rotated."""
        out = np.empty((band.shape[1], len(band) + -len(band) % BUCKET), F32)
        for rows, strip in _strips(band):
            turn = levels[rows, None] * ROTATION[: len(strip)]
            np.matmul(strip.T, turn, out=out[:, rows.start : rows.start + BUCKET])
        return out

    def code_buckets(self, *block: Any) -> Sequence[Array]:
        return reference.code_buckets(*block)

    def pack_buckets(
        self, codes: Array, scales: Array, depths: np.ndarray, gains: np.ndarray
    ) -> Tensors:
        return fitted.pack(codes, scales, depths, gains)

    def code_groups(self, *block: Any) -> Sequence[Array]:
        return reference_groups.code_groups(*block)

    def gather_bits(self, fields: np.ndarray, sources: np.ndarray) -> np.ndarray:
        return reference_groups.gather_bits(fields, sources)


def _strips(band: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """In fp32, a bucket of outputs at a time, which fits the cache."""
    for start in range(0, len(band), BUCKET):
        rows = slice(start, min(start + BUCKET, len(band)))
        yield rows, to_float32(band[rows])


class CpuArithmetic(PlainArithmetic):
    """Matmuls are in bytes, or in all four ranks of Planes: the error is far below any fit's."""

    name = "cpu"
    held_bytes = 1

    def __init__(self) -> None:
        self._work, self._encoder, self._multiplier = Workspace(), CpuEncoder(), CpuMultiplier()

    def hold(self, weights: np.ndarray) -> Multiply:
        if products.runs_here():
            return products.BytesProduct(self._work, weights)
        tensors = self._encoder.encode(weights, Planes())
        product = self._multiplier.place(
            [Matrix(Planes(), len(weights), weights.shape[1], tensors)]
        )
        return lambda x: np.asarray(product(mx.array(x), None, 1.0)[0])

    def narrow(self, x: np.ndarray, shares: np.ndarray) -> Narrowed:
        return Narrowed(*gram.narrow(self._work, x, shares))

    def gram(self, blocks: Sequence[Narrowed], order: np.ndarray) -> np.ndarray:
        if gram.has_dot_products():
            return gram.gram(self._work, blocks, order)
        return super().gram(blocks, order)

    def carrier(self, costs: np.ndarray) -> ldlq.Carry:
        return Carrier(self._work, costs) if gram.has_dot_products() else ldlq.carried

    def row_sizes(self, band: np.ndarray) -> tuple[np.ndarray, float]:
        return bands.row_sizes(self._work, band) if bands.takes(band) else super().row_sizes(band)

    def column_energies(self, band: np.ndarray, weighing: np.ndarray) -> np.ndarray:
        if bands.takes(band):
            return bands.column_energies(self._work, band, weighing)
        return super().column_energies(band, weighing)

    def transposed(self, band: np.ndarray) -> Array:
        return bands.columns(self._work, band) if bands.takes(band) else super().transposed(band)

    def rotated(self, band: np.ndarray, levels: np.ndarray) -> Array:
        if bands.takes(band):
            return bands.columns(self._work, band, levels)
        return super().rotated(band, levels)

    def code_buckets(self, *block: Any) -> Sequence[Array]:
        return code.code_buckets(self._work, *block)

    def pack_buckets(
        self, codes: Array, scales: Array, depths: np.ndarray, gains: np.ndarray
    ) -> Tensors:
        planes, scales = bands.pack_planes(self._work, codes, depths), scales[stored_order(depths)]
        return {"planes": planes, "depths": depths, "scales": scales, "gains": gains}

    def code_groups(self, *block: Any) -> Sequence[Array]:
        return groups.code_groups(self._work, *block)

    def gather_bits(self, fields: np.ndarray, sources: np.ndarray) -> np.ndarray:
        return groups.gather_bits(self._work, fields, sources)


def arithmetic_for(backend: str, encoder: Encoder | None = None) -> PlainArithmetic:
    """For the back end that an encoder's name begins with. Metal's comes back self-tested.

    If the test fails, the Metal `encoder` decides whether the fit stops or moves to the CPU.
    """
    if backend.startswith("metal"):
        from effort.backends.metal import guard
        from effort.quantize.metal import MetalArithmetic

        if guard.can_fit(encoder):
            return MetalArithmetic()
    return PlainArithmetic() if backend == "reference" else CpuArithmetic()
