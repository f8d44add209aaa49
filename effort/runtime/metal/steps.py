"""The steps of a decoder on Metal. Each matmul is two launches, with what surrounds it.

A pass takes the tokens of all its sequences as the rows of one array, so they share the matmuls.
MLX picks its own kernels by their shapes, and each rounds in its own way. So whatever is left to
MLX is done for one sequence at a time, and no result depends on the others.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.base import scaled_dot_product_attention

from effort.backends.metal.rotated import Fusion, RotatedMatmul, SharedRotated
from effort.backends.metal.shared import can_share
from effort.runtime.decoder import Attention, Branch, FeedForward, Mixture, Norm, no_step
from effort.runtime.model.layers import BucketLinear
from effort.runtime.model.meter import Cost
from effort.runtime.model.route import Unsupported

_ACTIVATIONS = {"silu": nn.silu, "gelu": nn.gelu, "gelu_tanh": nn.gelu_approx}
_NOT_BUCKETS = "an adapter wraps its layers, or some of them are not in buckets"


class Linear(NamedTuple):
    outputs: int
    inputs: int
    module: Any

    @classmethod
    def of(cls, module: Any) -> Linear:
        if isinstance(module, BucketLinear):
            return cls(module.projection.shape[-2], module.projection.shape[-1], module)
        if type(module) is not nn.Linear:
            raise Unsupported(_NOT_BUCKETS)
        return cls(module.weight.shape[0], module.weight.shape[1], module)


class Rows(NamedTuple):
    """How a pass's rows divide into sequences, and how its matmuls are to run."""

    edges: tuple[int, ...]  # where each sequence's rows start, and the count of them all
    effort: float
    batch_invariant: bool  # whether a row's result must be the same as it would be alone

    def apart(self, rows: mx.array) -> list[mx.array]:
        return list(mx.split(rows, self.edges[1:-1])) if len(self.edges) > 2 else [rows]


def joined(parts: Sequence[mx.array]) -> mx.array:
    return mx.concatenate(list(parts)) if len(parts) > 1 else parts[0]


class RmsNorm(NamedTuple):
    weights: mx.array
    epsilon: float

    @classmethod
    def of(cls, norm: Norm | None, dtype: mx.Dtype = mx.float32) -> RmsNorm:
        if norm is None:
            raise no_step("a layer with no norm before it")
        if norm.biases is not None or np.ptp(norm.weights.reshape(-1, norm.size), axis=0).any():
            raise no_step("a LayerNorm, or a norm whose weights differ by head")
        weights = mx.array(norm.weights[: norm.size]).astype(dtype)
        mx.eval(weights)  # the model may run in another thread
        return cls(weights, norm.eps)

    def __call__(self, x: mx.array) -> mx.array:
        return mx.fast.rms_norm(x, self.weights, self.epsilon)


class Residual(NamedTuple):
    """How a branch's result is added to the hidden state: after a norm and a scale, if any."""

    norm: RmsNorm | None = None
    scale: float = 1.0

    @classmethod
    def of(cls, branch: Branch, scale: float) -> Residual:
        return cls(branch.after and RmsNorm.of(branch.after), scale)

    @property
    def plain(self) -> bool:
        return self.norm is None and self.scale == 1

    def __call__(self, h: mx.array, y: mx.array) -> mx.array:
        y = y if self.norm is None else self.norm(y)
        return h + (y if self.scale == 1 else y * self.scale)


class FusedMatmul:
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
            raise Unsupported(_NOT_BUCKETS)
        projections = [each.projection for each in linears]
        members = [each.product for each in projections]
        if not all(isinstance(each, RotatedMatmul) for each in members):
            raise Unsupported("only effort's own kernels for Planes and Fitted take a whole step")
        if not can_share(members):
            raise Unsupported("its matrices are too small or too large to share a launch")
        if any("biases_by_expert" in each for each in linears):
            raise Unsupported("its experts have biases")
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
            return self._shared.run(x, experts, effort, h, rows.batch_invariant)
        y, rows_read = self._shared.run(x, experts, effort, None, rows.batch_invariant)
        return self._residual(h, y), rows_read


class UnfusedHead:
    """A head that is more than our kernels' matmul, as where some columns are kept exact."""

    routed = False

    def __init__(self, linear: BucketLinear, norm: RmsNorm) -> None:
        self._projection, self._norm, self.costs = linear.projection, norm, [linear.projection.cost]

    def __call__(self, rows: Rows, h: mx.array) -> Sequence[mx.array]:
        effort = min(rows.effort + self._projection.effort_bonus, 1.0)
        results = [self._projection.product(x, None, effort) for x in rows.apart(self._norm(h))]
        return list(map(joined, zip(*results, strict=True)))


def head(linear: Any, norm: Norm) -> FusedMatmul | UnfusedHead:
    plain = isinstance(linear, BucketLinear) and "bias" not in linear
    if plain and not isinstance(linear.projection.product, RotatedMatmul):
        return UnfusedHead(linear, RmsNorm.of(norm))
    return FusedMatmul([linear], RmsNorm.of(norm))


class FusedAttention:
    """An attention's two matmuls, and what MLX does between them for each sequence."""

    def __init__(self, branch: Branch, residual_scale: float) -> None:
        layer: Attention = branch.body
        if layer.cap or layer.sinks is not None:
            raise no_step("attention with sinks or a soft cap")
        if any(each.size != layer.size for each in layer.norms):
            raise no_step("a norm across the heads")
        dtype = getattr(layer.inputs[-1].module, "dtype", None) or mx.float32
        self._layer, self._norms = layer, [RmsNorm.of(each, dtype) for each in layer.norms]
        norm, residual = RmsNorm.of(branch.before), Residual.of(branch, residual_scale)
        self.qkv = FusedMatmul([each.module for each in layer.inputs], norm, dtype=dtype)
        self.output = FusedMatmul([layer.output.module], residual=residual)

    def _rope(self, x: mx.array, offset: Any) -> mx.array:
        return x if self._layer.rope is None else self._layer.rope(x, offset)

    def attend(self, qkv: mx.array, shape: Sequence[int], cache: Any, mask: Any) -> mx.array:
        """From a sequence's rows of `qkv` to `[rows, heads, 1, size]`."""
        (batch, length), layer = shape, self._layer
        offset, heads, growing = 0 if cache is None else cache.offset, layer.heads, layer.growing
        if length == 1:
            qkv = qkv.reshape(batch, -1, 1, layer.size)
        else:
            qkv = qkv.reshape(batch, length, -1, layer.size).swapaxes(1, 2)
        if self._norms:
            q, k, v = mx.split(qkv, [heads, heads + layer.kv_heads], 1)
            q, k = (self._rope(n(x), offset) for n, x in zip(self._norms, (q, k), strict=True))
        else:  # one launch rotates the queries and the keys
            both, v = mx.split(qkv, [heads + layer.kv_heads], 1)
            q, k = mx.split(self._rope(both, offset), [heads], 1)
        if growing and (isinstance(offset, mx.array) or offset + length > growing.period):
            q = (q * growing.query_scale(offset, length)).astype(q.dtype)
        if cache is not None:
            k, v = cache.update_and_fetch(k, v)
        mixed = scaled_dot_product_attention(q, k, v, cache, layer.scale, mask)
        return mixed if length == 1 else mixed.swapaxes(1, 2).reshape(-1, heads, 1, layer.size)


class FusedFeedForward:
    def __init__(self, layer: FeedForward, norm: RmsNorm | None, residual: Residual | None) -> None:
        if not layer.gated or layer.activation not in _ACTIVATIONS:
            raise no_step("its activation")
        swiglu = layer.activation == "silu" and len(layer.inputs) == 2  # which `up` can do itself
        self.up = FusedMatmul([each.module for each in layer.inputs], norm, swiglu)
        self.down = FusedMatmul([layer.output.module], residual=residual)
        self.activation: Any = None if swiglu else _ACTIVATIONS[layer.activation]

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


class FusedExperts:
    """A router, and the experts that it picks for each token."""

    def __init__(self, layer: Mixture, norm: RmsNorm, residual: Residual) -> None:
        if layer.shared:
            raise no_step("its shared_expert")
        if type(layer.router.module) is not nn.Linear:
            raise no_step("a router in buckets")
        self.norm, self.router, self.residual = norm, layer.router.module, residual
        self.top_k, self.softmax_of_all = layer.top_k, layer.softmax_of_all
        self.experts = FusedFeedForward(layer.experts, None, None)
        self.up, self.down = self.experts.up, self.experts.down

    def __call__(self, rows: Rows, x: mx.array, h: mx.array) -> Sequence[mx.array]:
        x = self.norm(x)
        picked, shares = zip(*map(self._route, rows.apart(x)), strict=True)
        y, *rows_read = self.experts(rows, x, None, joined(picked).flatten())
        parts = zip(rows.apart(y.reshape(len(h), self.top_k, -1)), shares, strict=True)
        mixed = joined([(part * share[..., None]).sum(axis=1) for part, share in parts])
        return self.residual(h, mixed), *rows_read

    def _route(self, x: mx.array) -> tuple[mx.array, mx.array]:
        scores = self.router(x)
        picked = mx.argpartition(scores, -self.top_k)[:, -self.top_k :]
        if self.softmax_of_all:
            return picked, mx.take_along_axis(mx.softmax(scores, -1), picked, -1)
        return picked, mx.softmax(mx.take_along_axis(scores, picked, -1), -1)


def feed_forward(branch: Branch, residual_scale: float) -> FusedFeedForward | FusedExperts:
    if branch.parallel:
        raise no_step("a feed-forward layer beside the attention")
    kind = FusedExperts if isinstance(branch.body, Mixture) else FusedFeedForward
    return kind(branch.body, RmsNorm.of(branch.before), Residual.of(branch, residual_scale))


class Span(NamedTuple):
    """The steps from one attention to the next, or to the logits. No cache takes part in it."""

    output: FusedMatmul
    feed_forward: FusedFeedForward | FusedExperts
    following: FusedMatmul | UnfusedHead

    @property
    def matmuls(self) -> list[FusedMatmul | UnfusedHead]:
        return [self.output, self.feed_forward.up, self.feed_forward.down, self.following]

    def run(self, rows: Rows, mixed: mx.array, h: mx.array) -> list[mx.array]:
        """The residual, the last matmul's result, and the rows that each matmul read."""
        h, read_first = self.output(rows, mixed, h)
        h, *read_between = self.feed_forward(rows, h, h)
        y, read_last = self.following(rows, h)
        return [h, y, read_first, *read_between, read_last]
