"""The heavy steps of a fit: in NumPy, with the CPU's kernels, and on a Mac's GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from scipy.linalg import blas

from effort.backends.cpu.encoder import CpuEncoder
from effort.backends.cpu.fitting import code, gram, products
from effort.backends.cpu.multiplier import CpuMultiplier
from effort.backends.cpu.workspace import Workspace
from effort.formats import Fitted, Matrix, Planes
from effort.formats.fitted import SCALES_TRIED
from effort.formats.planes import SCALES
from effort.io.arrays import U16, is_bf16, to_float32

Multiply = Callable[[np.ndarray], np.ndarray]  # from fp32 `x[T, in]` to `x @ W.T`

_GPU_ROWS = 2048  # of a Gram matrix at once, so that the GPU holds no second copy of it


class Block(NamedTuple):
    """Some tokens' inputs to a matrix, in a quarter of the memory of fp32.

    Rounding adds to a moment's diagonal only, and far less than the damping does.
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

    def narrow(self, x: np.ndarray) -> Block:
        steps = np.abs(x).max(axis=0) / np.float32(127)
        values = np.rint(np.divide(x, steps, out=np.zeros_like(x), where=steps > 1e-30))
        values = np.pad(values.astype(np.int8), ((0, -len(x) % 4), (0, 0)))
        return Block(np.ascontiguousarray(values.reshape(-1, 4, x.shape[1]).swapaxes(1, 2)), steps)

    def gram(self, blocks: Sequence[Block], order: np.ndarray) -> np.ndarray:
        """`X.T @ X` for the inputs in `order`. Only its upper triangle counts."""
        out = np.zeros((len(order), len(order)), np.float32)
        for block in blocks:
            blas.ssyrk(1.0, block.widened(order).T, 1.0, out.T, lower=True, overwrite_c=True)
        return out

    def code_block(
        self,
        weights: np.ndarray,
        carried: np.ndarray,
        feedback: np.ndarray,
        depths: np.ndarray,
        codes: np.ndarray,
        scales: np.ndarray,
        losses: np.ndarray,
    ) -> None:
        """Code rotated `weights[columns, 64 * n]`, last column first, and leave their errors there.

        Column `j` aims at its weights, plus `carried[j]`, plus `feedback[j, i]` times the error of
        each later column `i`. `losses[columns, n]` gets the squares by which it misses.
        """
        for j in reversed(range(len(weights))):
            target = weights[j] + carried[j] + feedback[j, j + 1 :] @ weights[j + 1 :]
            target, depth = target.reshape(-1, Fitted.size), int(depths[j])
            decoded = np.zeros_like(target)
            if depth:
                scales[j] = _best_scales(target, depth)
                cells, decoded = _rounded(target, scales[j], depth)
                codes[j] = cells.ravel().astype(np.uint8) << (8 - depth)
            losses[j] = np.square(target - decoded).sum(axis=1)
            weights[j] -= decoded.ravel()


def _rounded(buckets: np.ndarray, scales: np.ndarray, depth: int) -> tuple[np.ndarray, np.ndarray]:
    """Each value's cell, counted from the lowest, and the middle of that cell."""
    levels = 2 ** (depth - 1)
    widths = SCALES[scales][..., None] / np.float32(levels)
    cells = np.floor(buckets / np.where(widths > 0, widths, np.inf)).clip(-levels, levels - 1)
    return cells + levels, (cells + 0.5) * widths


def _best_scales(buckets: np.ndarray, depth: int) -> np.ndarray:
    reaching = np.searchsorted(SCALES, np.abs(buckets).max(axis=1))
    tried = (reaching + 1 - np.arange(SCALES_TRIED)[:, None]).clip(1, 255)
    errors = np.square(buckets - _rounded(buckets, tried, depth)[1]).sum(axis=2)
    return np.where(reaching > 0, tried[errors.argmin(axis=0), np.arange(len(buckets))], 0)


class CpuArithmetic(PlainArithmetic):
    """Products are in bytes, or in all four ranks of Planes: the error is far below any fit's."""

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

    def narrow(self, x: np.ndarray) -> Block:
        return Block(*gram.narrow(self._work, x))

    def gram(self, blocks: Sequence[Block], order: np.ndarray) -> np.ndarray:
        if gram.has_dot_products():
            return gram.gram(self._work, blocks, order)
        return super().gram(blocks, order)

    def code_block(self, *arrays: np.ndarray) -> None:
        code.code_block(self._work, *arrays)


class MlxArithmetic(CpuArithmetic):
    """The products and the moments, most of the work, as MLX's operations.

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

    def gram(self, blocks: Sequence[Block], order: np.ndarray) -> np.ndarray:
        out = np.zeros((len(order), len(order)), np.float32)
        with mx.stream(self.device):
            for start in range(0, len(blocks), 8):
                x = mx.concatenate([_on_device(b, order) for b in blocks[start : start + 8]])
                for top in range(0, len(order), _GPU_ROWS):
                    rows = slice(top, top + _GPU_ROWS)
                    out[rows, top:] += np.asarray(x[:, rows].T @ x[:, top:])
        mx.clear_cache()
        return out


def _on_device(block: Block, order: np.ndarray) -> mx.array:
    values = mx.array(block.values)[:, mx.array(order)].swapaxes(1, 2).reshape(-1, len(order))
    return values.astype(mx.float32) * mx.array(block.steps[order])


def arithmetic_for(backend: str) -> PlainArithmetic:
    """For the back end that an encoder's name begins with."""
    if backend.startswith("metal") and mx.metal.is_available():
        return MlxArithmetic()
    return PlainArithmetic() if backend == "reference" else CpuArithmetic()
