"""The layers that stand in for mlx-lm's. Activations are fp32."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from effort.backends import Matmul, Matmuls, Multiplier
from effort.formats import selection
from effort.runtime.model import lora
from effort.runtime.model.meter import Cost, Meter


def on_gpu() -> bool:
    return mx.default_device() == mx.gpu


class HeadReached(Exception):
    """Ends a prefill: mlx-lm's classes cannot be asked to stop before their head."""


@dataclass
class Dial:
    """The effort and the meter that all of a model's layers share."""

    effort: float = 1.0
    meter: Meter | None = None

    @contextlib.contextmanager
    def turned(self, effort: float, meter: Meter | None = None) -> Iterator[None]:
        """Run a block at another effort, and with another meter or none."""
        before = self.effort, self.meter
        self.effort, self.meter = selection.check_effort(effort), meter
        try:
            yield
        finally:
            self.effort, self.meter = before


@dataclass(frozen=True)
class Projection:
    """The matmul of one matrix, or of a stack of experts, and what it costs."""

    product: Matmul
    cost: Cost
    effort_bonus: float = 0.0  # the head is more sensitive than the layers
    shape: tuple[int, ...] = ()  # [out, in], or [experts, out, in]
    is_fitted: bool = False  # of a head: its bits already follow its inputs' sizes


class BucketLinear(nn.Module):
    """`nn.Linear`, and with `indices` `SwitchLinear`."""

    skipped = False  # of the head, during a prefill

    def __init__(self, projection: Projection, dial: Dial) -> None:
        super().__init__()
        self.projection, self.dial = projection, dial
        self.siblings: Siblings | None = None
        self.dtype: mx.Dtype | None = None  # of the result, where that is not fp32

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
        if self.skipped:
            raise HeadReached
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
        if "biases_by_expert" in self:
            y = y + self.biases_by_expert[given[1]][..., None, :]
        return y if self.dtype is None else y.astype(self.dtype)


class Siblings:
    """Projections of one input, such as q, k and v. The first call runs them all at once."""

    NAMES = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))

    def __init__(self, projections: Sequence[Projection], products: Matmuls) -> None:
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
