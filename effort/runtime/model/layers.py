"""The layers that stand in for mlx-lm's. Activations are fp32."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from effort.backends import Multiplier, Product, Products
from effort.formats import selection
from effort.runtime.model import lora


def on_gpu() -> bool:
    return mx.default_device() == mx.gpu


class Cost(NamedTuple):
    """What one product of a matrix has to read, and what the matrix holds in memory."""

    weights: int
    rows: int  # of every rank, loaded or not
    bytes_per_row: float
    fixed_bytes: float  # read whichever rows are chosen
    resident_bytes: float
    in_head: bool = False


@dataclass
class Totals:
    """Sums over products."""

    weights: float = 0
    weights_read: float = 0
    bytes_read: float = 0
    bytes_resident: float = 0


@dataclass
class Meter:
    """Counts what the products read, without making the host wait for the device.

    A count that is still lazy keeps its whole graph alive, and nothing else may ever ask for it: no
    one uses the last layer's results for a prompt. So counts are started in batches, and a batch is
    added up when the next one starts, by when it has long been computed.
    """

    BATCH = 1024  # vectors

    _lazy: list[tuple[mx.array, Cost]] = field(default_factory=list)
    _lazy_vectors: int = 0
    _started: list[tuple[mx.array, Cost]] = field(default_factory=list)
    _totals: tuple[Totals, Totals] = field(default_factory=lambda: (Totals(), Totals()))

    def add(self, rows_read: mx.array | np.ndarray, cost: Cost) -> None:
        """`rows_read` has a count for each vector."""
        if isinstance(rows_read, np.ndarray):
            self.count(float(rows_read.sum(dtype=np.float64)), rows_read.size, cost)
            return
        self._lazy.append((rows_read, cost))
        self._lazy_vectors += rows_read.size
        if self._lazy_vectors >= self.BATCH:
            self._start_batch()

    def count(self, rows: float, vectors: int, cost: Cost) -> None:
        """As `add`, for a sum that is already known."""
        totals = self._totals[cost.in_head]
        totals.weights += vectors * cost.weights
        totals.weights_read += rows / cost.rows * cost.weights
        totals.bytes_read += rows * cost.bytes_per_row + vectors * cost.fixed_bytes
        totals.bytes_resident += vectors * cost.resident_bytes

    def _start_batch(self) -> None:
        done, self._started, self._lazy, self._lazy_vectors = self._started, self._lazy, [], 0
        mx.async_eval([rows_read for rows_read, _ in self._started])
        mx.eval([rows_read for rows_read, _ in done])
        for rows_read, cost in done:
            self.add(np.asarray(rows_read), cost)

    def totals(self, head: bool = False) -> Totals:
        """Of the layers, or of a head that is stored as buckets."""
        while self._lazy or self._started:
            self._start_batch()
        return self._totals[head]

    @property
    def share(self) -> float:
        """Of the layers' rows, each counted by its length."""
        return self.totals().weights_read / max(self.totals().weights, 1)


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
    effort_bonus: float = 0.0  # the head is more sensitive than the layers
    shape: tuple[int, ...] = ()  # [out, in], or [experts, out, in]


class BucketLinear(nn.Module):
    """`nn.Linear`, and with `indices` `SwitchLinear`."""

    def __init__(self, projection: Projection, dial: Dial, bias: mx.array | None = None) -> None:
        super().__init__()
        self.projection, self.dial = projection, dial
        self.siblings: Siblings | None = None
        self.dtype: mx.Dtype | None = None  # of the result, where that is not fp32
        if bias is not None:
            self.bias = bias

    @property
    def effort(self) -> float:
        return min(self.dial.effort + self.projection.effort_bonus, 1.0)

    def to_lora(self, r: int, scale: float, dropout: float) -> Any:
        """mlx-lm looks for this name."""
        return lora.around_linear(self, self.projection.shape, r, scale)

    def _set_training_mode(self, mode: bool) -> None:
        if mode:
            lora.refuse_training()
        super()._set_training_mode(mode)

    def __call__(
        self, x: Any, indices: mx.array | None = None, sorted_indices: bool = False
    ) -> Any:
        """A NumPy array comes back as one, with no operation of MLX's to wait for."""
        given = x, indices
        if indices is not None:
            # x is [..., 1, in], with one vector for all of a token's experts or one for each.
            x = mx.broadcast_to(x, (*indices.shape, *x.shape[-2:]))
            indices = indices.reshape(-1).astype(mx.uint32)
        same_kind: Any = np.asarray if isinstance(x, np.ndarray) else mx.asarray
        vectors = mx.asarray(x.reshape(-1, x.shape[-1]), mx.float32)
        if self.siblings is None:
            y, rows_read = self.projection.product(vectors, indices, self.effort)
        else:
            y, rows_read = self.siblings.result(
                self.projection, given, vectors, indices, self.effort
            )
        if self.dial.meter is not None:
            self.dial.meter.add(rows_read, self.projection.cost)
        y = same_kind(y).reshape(*x.shape[:-1], -1)
        y = y + same_kind(self.bias) if "bias" in self else y
        return y if self.dtype is None else y.astype(self.dtype)


class Siblings:
    """Projections that are given the same array, so that the first call can serve them all."""

    NAMES = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))

    def __init__(self, projections: Sequence[Projection], products: Products) -> None:
        self._keys, self._products = [id(each) for each in projections], products
        self._given: tuple[Any, ...] = ()
        self._effort = 0.0
        self._ready: dict[int, tuple[mx.array, mx.array]] = {}

    @classmethod
    def link(cls, model: nn.Module, multiplier: Multiplier) -> None:
        for module, names in itertools.product(model.modules(), cls.NAMES):
            linears: list[Any] = [module.get(name) for name in names]
            if all(isinstance(linear, BucketLinear) for linear in linears):
                projections = [linear.projection for linear in linears]
                siblings = cls(projections, multiplier.together([p.product for p in projections]))
                for linear in linears:
                    linear.siblings = siblings

    def result(
        self,
        projection: Projection,
        given: tuple[Any, ...],
        vectors: mx.array,
        experts: mx.array | None,
        effort: float,
    ) -> tuple[mx.array, mx.array]:
        key = id(projection)
        if key not in self._ready:
            self._given, self._effort = given, effort
            self._ready = dict(
                zip(self._keys, self._products(vectors, experts, effort), strict=True)
            )
        served = effort == self._effort and all(map(operator.is_, given, self._given))
        result = self._ready.pop(key)
        if not self._ready:
            self._given = ()
        return result if served else projection.product(vectors, experts, effort)


class Embeddings(nn.Module):
    """The fp16 embeddings or head. Without a GPU it stays out of MLX, which is slow at fp16.

    `head` gives the logits in place of embeddings that the head is tied to.
    """

    def __init__(self, halves: np.ndarray, head: BucketLinear | None = None) -> None:
        super().__init__()
        self.head = head
        self.threads: int | None = None  # of the product, without a GPU
        self.weight = mx.array(halves) if on_gpu() else halves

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
