"""The steps of a decoder on Metal. Each product is two launches, with what surrounds it.

A pass takes the tokens of all its sequences as the rows of one array, so they share the products.
MLX picks its own kernels by their shapes, and each rounds in its own way. So whatever is left to
MLX is done for one sequence at a time, and no result depends on the others.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.models.base import create_attention_mask, scaled_dot_product_attention

from effort.backends.metal.rotated import Fusion, RotatedProduct, SharedRotated
from effort.backends.metal.shared import can_share
from effort.runtime.model.layers import BucketLinear
from effort.runtime.model.meter import Cost, Counts


class CannotFuse(Exception):
    """Why a model has to take mlx-lm's graph."""


class Segment(NamedTuple):
    """One caller's share of a pass."""

    tokens: mx.array  # `[batch, length]`
    caches: Sequence[Any]  # mlx-lm's, or None, for each layer


class Pass:
    """What the steps of one pass share. With `steady`, no product depends on the count of rows."""

    def __init__(self, segments: Sequence[Segment], effort: float, steady: bool) -> None:
        self.segments, self.effort, self.steady = segments, effort, steady
        self.edges = [0, *itertools.accumulate(each.tokens.size for each in segments)]
        self.counts: dict[str, Counts] = {}
        self._masks: dict[int | None, list[Any]] = {}

    def apart(self, rows: mx.array) -> list[mx.array]:
        return mx.split(rows, self.edges[1:-1]) if len(self.segments) > 1 else [rows]

    def each(self, function: Callable[[mx.array], mx.array], rows: mx.array) -> mx.array:
        return joined([function(part) for part in self.apart(rows)])

    def masks(self, layer: int, window: int | None) -> list[Any]:
        """The first layer with each window makes its masks, before its caches grow."""
        if window not in self._masks:
            self._masks[window] = [
                create_attention_mask(tokens, caches[layer], window)
                for tokens, caches in self.segments
            ]
        return self._masks[window]


def joined(parts: list[mx.array]) -> mx.array:
    return mx.concatenate(parts) if len(parts) > 1 else parts[0]


class FusedProduct:
    """Linear layers that take one input, after a norm if there is one."""

    def __init__(
        self,
        linears: Sequence[Any],
        norm: Any = None,
        gated: bool = False,
        dtype: mx.Dtype = mx.float32,
    ) -> None:
        if any(type(each) is not BucketLinear for each in linears):
            raise CannotFuse("an adapter wraps its layers, or its head is not in buckets")
        projections = [each.projection for each in linears]
        members = [each.product for each in projections]
        if not all(isinstance(each, RotatedProduct) for each in members):
            raise CannotFuse("only effort's own kernels for Planes and Fitted take a whole step")
        if not can_share(members):
            raise CannotFuse("its matrices are too small or too large to share a launch")
        biases = [each.get("bias", mx.zeros(each.projection.shape[-2])) for each in linears]
        bias = mx.concatenate(biases) if any("bias" in each for each in linears) else None
        gains, epsilon = (None, 0.0) if norm is None else (norm.weight.astype(mx.float32), norm.eps)
        mx.eval(bias, gains)  # the model may run in another thread
        self._shared = SharedRotated(members, Fusion(gains, epsilon, bias, gated, dtype))
        self._costs: list[Cost] = [each.cost for each in projections]
        self._bonus: float = projections[0].effort_bonus
        self._kind = "head" if self._costs[0].in_head else "layers"

    def __call__(
        self,
        run: Pass,
        x: mx.array,
        residual: mx.array | None = None,
        experts: mx.array | None = None,
    ) -> mx.array:
        effort = min(run.effort + self._bonus, 1.0)
        y, rows_read = self._shared.run(x, experts, effort, residual, run.steady)
        kind = self._kind if experts is None else "experts"
        if kind not in run.counts:
            run.counts[kind] = Counts([], [])
        run.counts[kind].rows_read.append(rows_read)
        run.counts[kind].costs.extend(self._costs)
        return y


class FusedAttention:
    def __init__(self, module: Any, norm: Any, layer: int, window: int | None) -> None:
        self._module, self._layer, self._window = module, layer, window
        self._heads, self._kv_heads, self._scale = module.n_heads, module.n_kv_heads, module.scale
        linears = [module[f"{name}_proj"] for name in "qkv"]
        self._dtype = getattr(module.v_proj, "dtype", None) or mx.float32
        self._qkv = FusedProduct(linears, norm, dtype=self._dtype)
        self._output = FusedProduct([module.o_proj])
        self._size = linears[0].projection.shape[0] // self._heads
        self._rope = module.rope
        self._growth = getattr(module, "query_scale", None)
        self._head_norms = []
        if "q_norm" in module:
            norms = module.q_norm, module.k_norm
            self._head_norms = [(each.weight.astype(self._dtype), each.eps) for each in norms]
            mx.eval(self._head_norms)

    def __call__(self, run: Pass, h: mx.array) -> mx.array:
        masks, layer = run.masks(self._layer, self._window), self._layer
        parts = zip(run.apart(self._qkv(run, h)), run.segments, masks, strict=True)
        mixed = [
            self._attend(qkv, *tokens.shape, caches[layer], mask)
            for qkv, (tokens, caches), mask in parts
        ]
        return self._output(run, joined(mixed), h)

    def _attend(self, qkv: mx.array, batch: int, length: int, cache: Any, mask: Any) -> mx.array:
        offset, heads = 0 if cache is None else cache.offset, self._heads
        if length == 1:
            qkv = qkv.reshape(batch, -1, 1, self._size)
        else:
            qkv = qkv.reshape(batch, length, -1, self._size).swapaxes(1, 2)
        if self._head_norms:
            q, k, v = mx.split(qkv, [heads, heads + self._kv_heads], axis=1)
            q = self._rope(mx.fast.rms_norm(q, *self._head_norms[0]), offset)
            k = self._rope(mx.fast.rms_norm(k, *self._head_norms[1]), offset)
        else:  # one launch turns the queries and the keys
            both, v = mx.split(qkv, [heads + self._kv_heads], axis=1)
            q, k = mx.split(self._rope(both, offset), [heads], axis=1)
        if self._growth and (isinstance(offset, mx.array) or offset + length > self._module.period):
            q = (q * self._growth(offset, length)).astype(self._dtype)
        if cache is not None:
            k, v = cache.update_and_fetch(k, v)
        mixed = scaled_dot_product_attention(q, k, v, cache, self._scale, mask)
        return (mixed if length == 1 else mixed.swapaxes(1, 2)).reshape(batch * length, -1)


class FusedFeedForward:
    def __init__(self, module: Any, norm: Any) -> None:
        self._up = FusedProduct([module.gate_proj, module.up_proj], norm, gated=True)
        self._down = FusedProduct([module.down_proj])

    def __call__(self, run: Pass, h: mx.array) -> mx.array:
        return self._down(run, self._up(run, h), h)


class FusedExperts:
    """A router, and the experts that it picks for each token."""

    def __init__(self, module: Any, norm: Any) -> None:
        self._norm, self._router, self._picks = norm, module.gate, module.num_experts_per_tok
        experts = module.switch_mlp
        self._up = FusedProduct([experts.gate_proj, experts.up_proj], gated=True)
        self._down = FusedProduct([experts.down_proj])

    def __call__(self, run: Pass, h: mx.array) -> mx.array:
        normed, picked, shares = zip(*map(self._route, run.apart(h)), strict=True)
        x, experts = joined(list(normed)), joined(list(picked)).flatten()
        y = self._down(run, self._up(run, x, experts=experts), experts=experts)
        parts = zip(run.apart(y.reshape(len(h), self._picks, -1)), shares, strict=True)
        return h + joined([(part * share[..., None]).sum(axis=1) for part, share in parts])

    def _route(self, h: mx.array) -> tuple[mx.array, mx.array, mx.array]:
        x = self._norm(h)
        scores = self._router(x)
        picked = mx.argpartition(-scores, self._picks - 1)[:, : self._picks]
        return x, picked, mx.softmax(mx.take_along_axis(scores, picked, -1), -1, precise=True)
