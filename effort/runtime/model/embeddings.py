"""The dense tables at a model's two ends."""

from __future__ import annotations

from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from effort.runtime.model import lora
from effort.runtime.model.layers import BucketLinear, on_gpu


class Embeddings(nn.Module):
    """The fp16 embeddings or head. Without a GPU it stays out of MLX, which is slow at fp16.

    `head` gives the logits in place of embeddings that the head is tied to.
    """

    def __init__(self, halves: np.ndarray, head: BucketLinear | None = None) -> None:
        super().__init__()
        self.head = head
        self.threads: int | None = None  # of the product, without a GPU
        stays = isinstance(halves, np.memmap) or not on_gpu()
        self.weight = halves if stays else mx.array(halves)

    def __call__(self, tokens: mx.array) -> mx.array:
        if isinstance(self.weight, mx.array):
            return self.weight[tokens].astype(mx.float32)
        return mx.array(self.weight[np.asarray(tokens)].astype(np.float32))

    def to_lora(self, r: int, scale: float, dropout: float) -> Any:
        return lora.around_embedding(self, self.weight.shape, r, scale)

    def as_linear(self, x: mx.array) -> mx.array:
        if self.head is not None:
            return self.head(x)
        if isinstance(self.weight, mx.array):
            # Some models' activations pass fp16's range, so each vector is scaled to at most 1.
            peak = mx.maximum(mx.abs(x).max(axis=-1, keepdims=True), 1).astype(mx.float32)
            return ((x / peak).astype(mx.float16) @ self.weight.T) * peak
        from effort.backends.cpu.multiplier import dense_product

        y = dense_product(self.weight, np.asarray(x).reshape(-1, x.shape[-1]), self.threads)
        return mx.array(y).reshape(*x.shape[:-1], -1)


class Head(Embeddings):
    __call__ = Embeddings.as_linear  # type: ignore[assignment]

    def to_lora(self, r: int, scale: float, dropout: float) -> Any:
        return lora.around_linear(self, self.weight.shape, r, scale)
