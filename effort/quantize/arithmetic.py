"""The heavy steps of a fit: in NumPy, with the CPU's kernels, and on a Mac's GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from scipy.linalg import blas, hadamard

from effort.backends.cpu.encoder import CpuEncoder
from effort.backends.cpu.fitting import code, gram, groups, products
from effort.backends.cpu.multiplier import CpuMultiplier
from effort.backends.cpu.workspace import Workspace
from effort.formats import Fitted, Matrix, Planes
from effort.formats.grid import Grid
from effort.formats.planes import SIGNS
from effort.io.arrays import F32, U16, is_bf16, to_float32
from effort.reference import fitting as reference
from effort.reference import groups as reference_groups

Multiply = Callable[[np.ndarray], np.ndarray]  # from fp32 `x[T, in]` to `x @ W.T`

BUCKET = Fitted.size
ROTATION = (SIGNS[:, None] * hadamard(BUCKET) / 8).astype(F32)
_GPU_ROWS = 2048  # of a Gram matrix at once, so that the GPU holds no second copy of it


class Narrowed(NamedTuple):
    """Some tokens' inputs to a matrix, in a quarter of the memory of fp32.

    Rounding adds to a Hessian's diagonal only, and far less than the damping does.
    """

    values: np.ndarray  # int8 `[tokens / 4, in, 4]`: four tokens lie together, padded with zeros
    steps: np.ndarray  # `[in]`: what a value of 1 stands for

    def widened(self, order: np.ndarray) -> np.ndarray:
        by_token = self.values[:, order].swapaxes(1, 2).reshape(-1, len(order))
        return by_token * self.steps[order]


class PlainArithmetic:
    """NumPy and BLAS: what the others must agree with."""

    name = "reference"
    device = mx.cpu  # for the rest of the model: attention, norms and activations
    held_bytes = 4  # for each weight that `hold` keeps

    def hold(self, weights: np.ndarray) -> Multiply:
        matrix = to_float32(weights)
        return lambda x: x @ matrix.T

    def narrow(self, x: np.ndarray) -> Narrowed:
        steps = np.abs(x).max(axis=0) / np.float32(127)
        values = np.rint(np.divide(x, steps, out=np.zeros_like(x), where=steps > 1e-30))
        values = np.pad(values.astype(np.int8), ((0, -len(x) % 4), (0, 0)))
        return Narrowed(
            np.ascontiguousarray(values.reshape(-1, 4, x.shape[1]).swapaxes(1, 2)), steps
        )

    def gram(self, blocks: Sequence[Narrowed], order: np.ndarray) -> np.ndarray:
        """`X.T @ X` for the inputs in `order`. Only its upper triangle counts."""
        out = np.zeros((len(order), len(order)), np.float32)
        for block in blocks:
            blas.ssyrk(1.0, block.widened(order).T, 1.0, out.T, lower=True, overwrite_c=True)
        return out

    def row_sizes(self, band: np.ndarray) -> tuple[np.ndarray, float]:
        """Each row's mean magnitude, and the greatest magnitude of all: NaN if there is a NaN."""
        strips = (np.abs(strip) for _, strip in _strips(band))
        means, peaks = zip(*((sizes.mean(axis=1), sizes.max()) for sizes in strips), strict=True)
        return np.concatenate(means), float(np.max(peaks))

    def column_energies(self, band: np.ndarray, weighing: np.ndarray) -> np.ndarray:
        """`weighing @ band**2`."""
        weighing = weighing.astype(F32)
        return np.sum([weighing[rows] @ np.square(s) for rows, s in _strips(band)], axis=0)

    def transposed(self, band: np.ndarray) -> np.ndarray:
        """As fp32 `[in, 64 * n]`, padded with zeros."""
        out = np.zeros((band.shape[1], len(band) + -len(band) % BUCKET), F32)
        for rows, strip in _strips(band):
            out[:, rows] = strip.T
        return out

    def rotated(self, band: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """The same, with each output times its level, and then each bucket rotated."""
        out = np.empty((band.shape[1], len(band) + -len(band) % BUCKET), F32)
        for rows, strip in _strips(band):
            turn = levels[rows, None] * ROTATION[: len(strip)]
            np.matmul(strip.T, turn, out=out[:, rows.start : rows.start + BUCKET])
        return out

    def code_buckets(self, *block: Any) -> Sequence[Any]:
        return reference.code_buckets(*block)

    def code_groups(self, grid: Grid, *block: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return reference_groups.code_groups(grid, *block)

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

    def narrow(self, x: np.ndarray) -> Narrowed:
        return Narrowed(*gram.narrow(self._work, x))

    def gram(self, blocks: Sequence[Narrowed], order: np.ndarray) -> np.ndarray:
        if gram.has_dot_products():
            return gram.gram(self._work, blocks, order)
        return super().gram(blocks, order)

    def code_buckets(self, *block: Any) -> tuple[np.ndarray, ...]:
        return code.code_buckets(self._work, *block)

    def code_groups(self, grid: Grid, *block: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return groups.code_groups(self._work, grid, *block)

    def gather_bits(self, fields: np.ndarray, sources: np.ndarray) -> np.ndarray:
        return groups.gather_bits(self._work, fields, sources)


class MlxArithmetic(CpuArithmetic):
    """The matmuls and the Hessians, most of the work, as MLX's operations.

    Coding stays on the CPU: each column waits for the one before it, which suits no GPU.
    """

    name = "metal"
    held_bytes = 2

    def __init__(self, device: mx.DeviceType = mx.gpu) -> None:
        super().__init__()
        self.device = device

    def hold(self, weights: np.ndarray) -> Multiply:
        with mx.stream(self.device):
            bf16 = is_bf16(weights)
            matrix = mx.array(weights.view(U16)).view(mx.bfloat16) if bf16 else mx.array(weights)

        def multiply(x: np.ndarray) -> np.ndarray:
            with mx.stream(self.device):
                return np.asarray(mx.array(x) @ matrix.astype(mx.float32).T)

        return multiply

    def gram(self, blocks: Sequence[Narrowed], order: np.ndarray) -> np.ndarray:
        out = np.zeros((len(order), len(order)), np.float32)
        with mx.stream(self.device):
            for start in range(0, len(blocks), 8):
                x = mx.concatenate([_on_device(b, order) for b in blocks[start : start + 8]])
                for top in range(0, len(order), _GPU_ROWS):
                    rows = slice(top, top + _GPU_ROWS)
                    out[rows, top:] += np.asarray(x[:, rows].T @ x[:, top:])
        mx.clear_cache()
        return out


def _on_device(block: Narrowed, order: np.ndarray) -> mx.array:
    values = mx.array(block.values)[:, mx.array(order)].swapaxes(1, 2).reshape(-1, len(order))
    return values.astype(mx.float32) * mx.array(block.steps[order])


def arithmetic_for(backend: str) -> PlainArithmetic:
    """For the back end that an encoder's name begins with."""
    if backend.startswith("metal") and mx.metal.is_available():
        return MlxArithmetic()
    return PlainArithmetic() if backend == "reference" else CpuArithmetic()
