"""The layers that stand in for mlx-lm's. Activations are fp32."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from effort.backends import Product
from effort.formats import selection


def on_gpu() -> bool:
    return mx.default_device() == mx.gpu


class Cost(NamedTuple):
    """What one product of a matrix has to read."""

    weights: int
    rows: int  # of every rank, loaded or not
    bytes_a_row: float
    fixed_bytes: float  # the stats, from which the rows are chosen


@dataclass
class Meter:
    """Counts what the products read. Counts stay on the device until a figure is asked for."""

    _pending: list[tuple[mx.array, Cost]] = field(default_factory=list)
    _totals: np.ndarray = field(default_factory=lambda: np.zeros(3))

    def add(self, rows_read: mx.array, cost: Cost) -> None:
        self._pending.append((rows_read, cost))
        if len(self._pending) == 8192:  # the older half has long been computed: no waiting
            self._fold(4096)

    def _fold(self, count: int) -> np.ndarray:
        for rows_read, cost in self._pending[:count]:
            rows, vectors = np.asarray(rows_read).sum(dtype=np.int64), rows_read.size
            read = rows * cost.bytes_a_row + vectors * cost.fixed_bytes
            self._totals += vectors * cost.weights, rows / cost.rows * cost.weights, read
        del self._pending[:count]
        return self._totals

    @property
    def share(self) -> float:
        """Of the rows, each counted by its length."""
        weights, weights_read, _ = self._fold(len(self._pending))
        return float(weights_read / max(weights, 1))

    @property
    def bits_a_weight(self) -> float:
        weights, _, bytes_read = self._fold(len(self._pending))
        return float(8 * bytes_read / max(weights, 1))


@dataclass
class Dial:
    """What all of a model's layers share."""

    effort: float = 1.0
    meter: Meter | None = None

    @contextlib.contextmanager
    def turned(self, effort: float) -> Iterator[None]:
        """For a while at another effort, and unmetered."""
        before = self.effort, self.meter
        self.effort, self.meter = selection.check_effort(effort), None
        try:
            yield
        finally:
            self.effort, self.meter = before


@dataclass(frozen=True)
class Projection:
    """A product over one matrix or over one of each expert, and what it costs."""

    product: Product
    cost: Cost


class BucketLinear(nn.Module):
    """`nn.Linear`, and with `indices` `SwitchLinear`."""

    def __init__(self, projection: Projection, dial: Dial, bias: mx.array | None = None) -> None:
        super().__init__()
        self._projection, self._dial = projection, dial
        if bias is not None:
            self.bias = bias

    def __call__(
        self, x: Any, indices: mx.array | None = None, sorted_indices: bool = False
    ) -> Any:
        """A NumPy array comes back as one, with no operation of MLX's to wait for."""
        if indices is not None:
            # x is [..., 1, in], with one vector for all of a token's experts or one for each.
            x = mx.broadcast_to(x, (*indices.shape, *x.shape[-2:]))
            indices = indices.reshape(-1).astype(mx.uint32)
        same_kind: Any = np.asarray if isinstance(x, np.ndarray) else mx.asarray
        vectors = mx.asarray(x.reshape(-1, x.shape[-1]), mx.float32)
        y, rows_read = self._projection.product(vectors, indices, self._dial.effort)
        if self._dial.meter is not None:
            self._dial.meter.add(rows_read, self._projection.cost)
        y = same_kind(y).reshape(*x.shape[:-1], -1)
        return y + same_kind(self.bias) if "bias" in self else y


class Table(nn.Module):
    """The fp16 embeddings or head. Without a GPU it stays out of MLX, which is slow at fp16."""

    def __init__(self, halves: np.ndarray) -> None:
        super().__init__()
        self.weight = mx.array(halves) if on_gpu() else halves

    def __call__(self, tokens: mx.array) -> mx.array:
        if isinstance(self.weight, mx.array):
            return self.weight[tokens].astype(mx.float32)
        return mx.array(self.weight[np.asarray(tokens)].astype(np.float32))

    def as_linear(self, x: mx.array) -> mx.array:
        if isinstance(self.weight, mx.array):
            return (x.astype(mx.float16) @ self.weight.T).astype(mx.float32)
        from effort.backends.cpu.multiplier import dense_product

        y = dense_product(self.weight, np.asarray(x).reshape(-1, x.shape[-1]))
        return mx.array(y).reshape(*x.shape[:-1], -1)


class Head(Table):
    __call__ = Table.as_linear  # type: ignore[assignment]
