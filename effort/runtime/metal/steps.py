"""The steps of a decoder on Metal. Each product is two launches, with what surrounds it.

A pass takes the tokens of all its sequences as the rows of one array, so they share the products.
MLX picks its own kernels by their shapes, and each rounds in its own way. So whatever is left to
MLX is done for one sequence at a time, and no result depends on the others.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.models.base import scaled_dot_product_attention

from effort.backends.metal.rotated import Fusion, RotatedProduct, SharedRotated
from effort.backends.metal.shared import can_share
from effort.runtime.model.layers import BucketLinear
from effort.runtime.model.meter import Cost
from effort.runtime.model.rope import GrowingAttention


class CannotFuse(Exception):
    """Why a model has to take mlx-lm's graph."""


class Rows(NamedTuple):
    """All that a pass's products depend on, besides their inputs."""

    edges: tuple[int, ...]  # where each sequence's rows start, and the count of them all
    effort: float
    steady: bool  # whether a row must get the very bits that it would alone

    def apart(self, rows: mx.array) -> list[mx.array]:
        return list(mx.split(rows, self.edges[1:-1])) if len(self.edges) > 2 else [rows]


def joined(parts: Sequence[mx.array]) -> mx.array:
    return mx.concatenate(list(parts)) if len(parts) > 1 else parts[0]


class RmsNorm(NamedTuple):
    weights: mx.array
    epsilon: float

    def __call__(self, x: mx.array) -> mx.array:
        return mx.fast.rms_norm(x, self.weights, self.epsilon)


class Residual(NamedTuple):
    """How a step's result joins the hidden state, where that is more than a sum."""

    norm: RmsNorm | None = None
    scale: float = 1.0

    @property
    def plain(self) -> bool:
        return self.norm is None and self.scale == 1

    def __call__(self, h: mx.array, y: mx.array) -> mx.array:
        y = y if self.norm is None else self.norm(y)
        return h + (y if self.scale == 1 else y * self.scale)


class FusedProduct:
    """Linear layers that take one input, after a norm if there is one."""

    def __init__(
        self,
        linears: Sequence[Any],
        norm: RmsNorm | None = None,
        gated: bool = False,
        dtype: mx.Dtype = mx.float32,
        residual: Residual | None = None,
    ) -> None:
        if not all(isinstance(each, BucketLinear) for each in linears):
            raise CannotFuse("an adapter wraps its layers, or some of them are not in buckets")
        projections = [each.projection for each in linears]
        members = [each.product for each in projections]
        if not all(isinstance(each, RotatedProduct) for each in members):
            raise CannotFuse("only effort's own kernels for Planes and Fitted take a whole step")
        if not can_share(members):
            raise CannotFuse("its matrices are too small or too large to share a launch")
        if any("biases_by_expert" in each for each in linears):
            raise CannotFuse("its experts have biases")
        biases = [each.get("bias", mx.zeros(each.projection.shape[-2])) for each in linears]
        bias = mx.concatenate(biases) if any("bias" in each for each in linears) else None
        mx.eval(bias)  # the model may run in another thread
        gains, epsilon = norm or (None, 0.0)
        self._shared = SharedRotated(members, Fusion(gains, epsilon, bias, gated, dtype))
        self._bonus: float = projections[0].effort_bonus
        self._residual = None if residual is None or residual.plain else residual
        self.costs: list[Cost] = [each.cost for each in projections]
        self.routed = len(projections[0].shape) > 2

    def __call__(
        self, rows: Rows, x: mx.array, h: mx.array | None = None, experts: mx.array | None = None
    ) -> Sequence[mx.array]:
        """The result, added to `h` if that is given, and the counts of rows read."""
        effort = min(rows.effort + self._bonus, 1.0)
        if h is None or self._residual is None:
            return self._shared.run(x, experts, effort, h, rows.steady)
        y, rows_read = self._shared.run(x, experts, effort, None, rows.steady)
        return self._residual(h, y), rows_read


class UnfusedHead:
    """One that is more than our kernels' product, as where some columns are kept exact."""

    routed = False

    def __init__(self, linear: BucketLinear, norm: RmsNorm) -> None:
        self._projection, self._norm, self.costs = linear.projection, norm, [linear.projection.cost]

    def __call__(self, rows: Rows, h: mx.array) -> Sequence[mx.array]:
        effort = min(rows.effort + self._projection.effort_bonus, 1.0)
        results = [self._projection.product(x, None, effort) for x in rows.apart(self._norm(h))]
        return list(map(joined, zip(*results, strict=True)))


class FusedAttention(NamedTuple):
    """Its two products, and what MLX does between them for each sequence."""

    qkv: FusedProduct
    output: FusedProduct
    heads: int
    kv_heads: int
    size: int  # of a head
    scale: float
    window: int | None
    head_norms: Sequence[RmsNorm]  # of the queries and of the keys, or none
    rope: Callable[[mx.array, Any], mx.array]
    growing: GrowingAttention | None

    def attend(self, qkv: mx.array, shape: Sequence[int], cache: Any, mask: Any) -> mx.array:
        """From a sequence's rows of `qkv` to `[rows, heads, 1, size]`."""
        batch, length = shape
        offset, heads = 0 if cache is None else cache.offset, self.heads
        if length == 1:
            qkv = qkv.reshape(batch, -1, 1, self.size)
        else:
            qkv = qkv.reshape(batch, length, -1, self.size).swapaxes(1, 2)
        if self.head_norms:
            q, k, v = mx.split(qkv, [heads, heads + self.kv_heads], 1)
            q, k = (self.rope(n(x), offset) for n, x in zip(self.head_norms, (q, k), strict=True))
        else:  # one launch turns the queries and the keys
            both, v = mx.split(qkv, [heads + self.kv_heads], 1)
            q, k = mx.split(self.rope(both, offset), [heads], 1)
        growing = self.growing
        if growing and (isinstance(offset, mx.array) or offset + length > growing.period):
            q = (q * growing.query_scale(offset, length)).astype(q.dtype)
        if cache is not None:
            k, v = cache.update_and_fetch(k, v)
        mixed = scaled_dot_product_attention(q, k, v, cache, self.scale, mask)
        return mixed if length == 1 else mixed.swapaxes(1, 2).reshape(-1, heads, 1, self.size)


class FusedFeedForward(NamedTuple):
    up: FusedProduct
    down: FusedProduct
    activation: Callable[[mx.array], mx.array] | None  # of the gates, unless `up` does SwiGLU

    def __call__(
        self, rows: Rows, x: mx.array, h: mx.array | None, experts: mx.array | None = None
    ) -> Sequence[mx.array]:
        """The result, added to `h` if that is given, and the rows that `up` and `down` read."""
        x, read_up = self.up(rows, x, None, experts)
        if self.activation:
            gates, values = mx.split(x, 2, 1)
            x = self.activation(gates) * values
        y, read_down = self.down(rows, x, h, experts)
        return y, read_up, read_down


class FusedExperts(NamedTuple):
    """A router, and the experts that it picks for each token."""

    norm: RmsNorm
    router: Callable[[mx.array], mx.array]
    picks: int
    softmax_of_all: bool  # the experts, and not only of those that are picked
    experts: FusedFeedForward
    residual: Residual

    @property
    def up(self) -> FusedProduct:
        return self.experts.up

    @property
    def down(self) -> FusedProduct:
        return self.experts.down

    def __call__(self, rows: Rows, x: mx.array, h: mx.array) -> Sequence[mx.array]:
        x = self.norm(x)
        picked, shares = zip(*map(self._route, rows.apart(x)), strict=True)
        y, *rows_read = self.experts(rows, x, None, joined(picked).flatten())
        parts = zip(rows.apart(y.reshape(len(h), self.picks, -1)), shares, strict=True)
        mixed = joined([(part * share[..., None]).sum(axis=1) for part, share in parts])
        return self.residual(h, mixed), *rows_read

    def _route(self, x: mx.array) -> tuple[mx.array, mx.array]:
        scores = self.router(x)
        picked = mx.argpartition(scores, -self.picks)[:, -self.picks :]
        if self.softmax_of_all:
            return picked, mx.take_along_axis(mx.softmax(scores, -1), picked, -1)
        return picked, mx.softmax(mx.take_along_axis(scores, picked, -1), -1)


class Span(NamedTuple):
    """All from one attention to the next, or to the logits. No cache takes part in it."""

    output: FusedProduct
    feed_forward: FusedFeedForward | FusedExperts
    following: FusedProduct | UnfusedHead

    @property
    def products(self) -> list[FusedProduct | UnfusedHead]:
        return [self.output, self.feed_forward.up, self.feed_forward.down, self.following]

    def run(self, rows: Rows, mixed: mx.array, h: mx.array) -> list[mx.array]:
        """The residual, the last product's result, and the rows that each product read."""
        h, read_first = self.output(rows, mixed, h)
        h, *read_between = self.feed_forward(rows, h, h)
        y, read_last = self.following(rows, h)
        return [h, y, read_first, *read_between, read_last]
