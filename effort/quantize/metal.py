"""A fit's heavy steps on a Mac's GPU. Only statistics and finished bytes come back to NumPy."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from effort.backends.metal import fitting
from effort.backends.metal.encoder import CACHE_BYTES
from effort.errors import BackendError, NonFiniteError
from effort.formats.fitted import stored_order
from effort.io.arrays import Tensors
from effort.quantize.arithmetic import BUCKET, ROTATION, Multiply, Narrowed, PlainArithmetic
from effort.quantize.arrays import Array, evaluated, floats, in_mlx
from effort.quantize.ldlq import runs
from effort.runtime.model.embeddings import as_mlx

_BLOCKS_AT_ONCE = 4  # of tokens, in one matmul of a Gram matrix


class Triangle:
    """The upper triangle of a square matrix, as a panel of rows for each of `ldlq`'s runs.

    A panel starts at its diagonal. MLX changes an array by copying it, and this way copies little.
    """

    def __init__(self, width: int) -> None:
        self.panels = {
            start: mx.zeros((end - start, width - start)) for start, end in runs(width)[::-1]
        }

    def __getitem__(self, at: tuple[slice, slice]) -> mx.array:
        """Some rows of one panel, and some of its columns."""
        start = max(start for start in self.panels if start <= at[0].start)
        rows, columns = (slice(s.start - start, s.stop and s.stop - start) for s in at)
        return self.panels[start][rows, columns]

    def __iadd__(self, square: mx.array) -> Triangle:
        for start, panel in self.panels.items():
            panel += square[start : start + len(panel), start:]
        return self

    def diagonal(self) -> np.ndarray:
        return np.asarray(mx.concatenate([panel.diagonal() for panel in self.panels.values()]))


class MetalArithmetic(PlainArithmetic):
    """MLX's matmuls in fp32, and the kernels of `backends.metal.fitting`."""

    name = "metal"
    device = mx.gpu
    held_bytes = 2

    def __init__(self) -> None:
        # Recent GPUs would multiply in TF32, whose errors can leave a large Hessian indefinite.
        os.environ.setdefault("MLX_ENABLE_TF32", "0")
        weakref.finalize(self, mx.set_cache_limit, mx.set_cache_limit(CACHE_BYTES))

    def array(self, x: mx.array) -> Array:
        return evaluated(x)

    def hold(self, weights: np.ndarray) -> Multiply:
        matrix = _held(weights)
        return lambda x: x @ matrix.astype(mx.float32).T

    def hold_transposed(self, weights: np.ndarray) -> Multiply:
        matrix = _held(weights)
        return lambda x: x @ matrix.astype(mx.float32)

    def narrow(self, x: Array, shares: np.ndarray) -> Narrowed:
        """Its values are `[tokens, in]`."""
        x = in_mlx(x) * mx.array(shares[:, None], mx.float32)
        steps = x.abs().max(axis=0) / 127
        values = (x * mx.where(steps > 1e-30, 1 / steps, 0)).round().astype(mx.int8)
        values, steps, squares = evaluated([values, steps, x.square().sum(axis=0)])
        return Narrowed(values, steps, np.asarray(squares))

    def gram(self, blocks: Sequence[Narrowed], order: np.ndarray) -> Triangle:
        gram, places = Triangle(len(order)), mx.array(order)
        for first in range(0, len(blocks), _BLOCKS_AT_ONCE):
            some: Sequence[Any] = blocks[first : first + _BLOCKS_AT_ONCE]
            x = mx.concatenate([values[:, places] * steps[places] for values, steps, _ in some])
            for start, panel in gram.panels.items():
                gram.panels[start] = mx.addmm(
                    panel, x[:, start : start + len(panel)].T, x[:, start:]
                )
            mx.eval(gram.panels)
        return gram

    def symmetric(self, gram: Triangle) -> Array:
        rows = [mx.pad(panel, [(0, 0), (start, 0)]) for start, panel in gram.panels.items()]
        upper = mx.triu(mx.concatenate(rows))
        return evaluated(upper + mx.triu(upper, 1).T)

    def factor(self, gram: Triangle, diagonal: np.ndarray) -> tuple[Array, np.ndarray]:
        """Each panel loses the part of those above it, and is then factored in its place."""
        added, pivots = mx.array(diagonal - gram.diagonal()), dict[int, mx.array]()
        for start, rest in gram.panels.items():
            count, rows, found = len(rest), [], []
            for above, its in pivots.items():
                rest = _eliminated(rest, gram.panels[above][:, start - above :], its)
            for done in range(0, count, fitting.FACTOR_ROWS):
                size = min(fitting.FACTOR_ROWS, count - done)
                factor, its = fitting.factor_rows(rest[:size], added[start + done :][:size])
                rows.append(mx.pad(factor, [(0, 0), (done, 0)]))
                found.append(its)
                if done + size < count:
                    rest = _eliminated(rest[size:, size:], factor[:, size:], its)
            gram.panels[start], pivots[start] = evaluated(list(map(mx.concatenate, (rows, found))))
        costs = np.asarray(mx.concatenate(list(pivots.values())), np.float64)
        if not (costs > 0).all():
            raise BackendError("the GPU's factor of a Hessian is not positive: use --backend cpu")
        return gram, costs

    def row_sizes(self, band: np.ndarray) -> tuple[np.ndarray, float]:
        sizes = floats(band).abs()
        means, peak = map(np.asarray, evaluated([sizes.mean(axis=1), sizes.max()]))
        return means, float(np.maximum(peak, means.max()))  # a NaN is sure to be in a mean

    def column_energies(self, band: np.ndarray, weighing: np.ndarray) -> np.ndarray:
        return np.asarray(mx.array(weighing) @ floats(band).square())

    def transposed(self, band: np.ndarray) -> Array:
        return evaluated(mx.contiguous(_in_buckets(as_mlx(band)).T).astype(mx.float32))

    def rotated(self, band: np.ndarray, levels: np.ndarray) -> Array:
        levelled = self.transposed(band) * _in_buckets(mx.array(levels)[:, None]).T
        rotated = levelled.reshape(-1, BUCKET) @ mx.array(ROTATION)
        return evaluated(rotated.reshape(levelled.shape))

    def code_buckets(self, *block: Any) -> Sequence[Array]:
        return fitting.code_buckets(*block)

    def pack_buckets(
        self, codes: Array, scales: Array, depths: np.ndarray, gains: np.ndarray
    ) -> Tensors:
        packed = [fitting.pack_planes(codes, depths), scales[mx.array(stored_order(depths))]]
        planes, scales = map(np.asarray, evaluated(packed))
        return {"planes": planes, "depths": depths, "scales": scales, "gains": gains}

    def code_groups(self, *block: Any) -> Sequence[Array]:
        return fitting.code_groups(*block)

    def gather_bits(self, fields: Array, sources: np.ndarray) -> np.ndarray:
        return np.asarray(fitting.gather_bits(fields, sources))


def _held(weights: np.ndarray) -> mx.array:
    """In 16 bits, which for fp32 is still finer than the CPU's matmuls."""
    matrix = as_mlx(weights)
    matrix = matrix.astype(mx.bfloat16) if matrix.itemsize > 2 else matrix
    if not np.asarray(mx.isfinite(matrix).all()):
        raise NonFiniteError
    return matrix


def _in_buckets(rows: mx.array) -> mx.array:
    """With zeros to fill the last bucket."""
    missing = -len(rows) % BUCKET
    return mx.pad(rows, [(0, missing), (0, 0)]) if missing else rows


def _eliminated(rest: mx.array, factor: mx.array, pivots: mx.array) -> mx.array:
    """Rows of a Gram matrix, less the part of some earlier rows of its factor."""
    return mx.addmm(rest, (factor[:, : len(rest)] * pivots[:, None]).T, factor, alpha=-1)
