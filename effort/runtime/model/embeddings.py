"""The dense embeddings and output head."""

from __future__ import annotations

from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from effort.io.arrays import F16, U16, is_bf16
from effort.runtime.model import lora
from effort.runtime.model.layers import HeadReached, on_gpu


def as_mlx(values: np.ndarray) -> mx.array:
    """The same values in the same type. NumPy has no bf16 of its own."""
    return mx.array(values.view(U16)).view(mx.bfloat16) if is_bf16(values) else mx.array(values)


class Embeddings(nn.Module):
    """A table of embeddings. Without a GPU an fp16 one stays out of MLX, which is slow at fp16."""

    skipped = False  # as the head, during a prefill

    def __init__(self, values: Any) -> None:
        super().__init__()
        self.head: Any = None  # gives the logits, where the graph takes them from this table
        self.threads: int | None = None  # of the matmul, without a GPU
        stays = isinstance(values, mx.array | np.memmap) or (values.dtype == F16 and not on_gpu())
        self.weight = values if stays else as_mlx(values)

    def __call__(self, tokens: mx.array) -> mx.array:
        if isinstance(self.weight, mx.array):
            return self.weight[tokens].astype(mx.float32)
        return mx.array(self.weight[np.asarray(tokens)].astype(np.float32))

    def to_lora(self, r: int, scale: float, dropout: float) -> Any:
        return lora.around_embedding(self, self.weight.shape, r, scale)

    def as_linear(self, x: mx.array) -> mx.array:
        if self.skipped:
            raise HeadReached
        if self.head is not None:
            return self.head(x)
        if isinstance(self.weight, mx.array):
            # Some models' activations pass fp16's range, so each vector is scaled to at most 1.
            peak = mx.maximum(mx.abs(x).max(axis=-1, keepdims=True), 1).astype(mx.float32)
            return ((x / peak).astype(mx.float16) @ self.weight.T) * peak
        from effort.backends.cpu.multiplier import dense_matmul

        y = dense_matmul(self.weight, np.asarray(x).reshape(-1, x.shape[-1]), self.threads)
        return mx.array(y).reshape(*x.shape[:-1], -1)


class Head(Embeddings):
    def __call__(self, x: mx.array) -> mx.array:
        y = self.as_linear(x)
        return y + self.bias if "bias" in self else y

    def to_lora(self, r: int, scale: float, dropout: float) -> Any:
        return lora.around_linear(self, self.weight.shape, r, scale)
