"""The steps of a decoder on Metal. Each product is two launches, with what surrounds it.

A pass takes the tokens of all its sequences as the rows of one array, so they share the products.
MLX picks its own kernels by their shapes, and each rounds in its own way. So whatever is left to
MLX is done for one sequence at a time, and no result depends on the others.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.models.base import scaled_dot_product_attention

from effort.backends.metal.rotated import Fusion, RotatedProduct, SharedRotated
from effort.backends.metal.shared import can_share
from effort.runtime.model.layers import BucketLinear
from effort.runtime.model.meter import Cost


class CannotFuse(Exception):
    """Why a model has to take mlx-lm's graph."""


class Rows(NamedTuple):
    """All that a pass's products depend on, besides their inputs."""

    edges: tuple[int, ...]  # where each sequence's rows start, and the count of them all
    effort: float
    steady: bool  # whether a row must get the very bits that it would alone

    def apart(self, rows: mx.array) -> list[mx.array]:
        return mx.split(rows, self.edges[1:-1]) if len(self.edges) > 2 else [rows]


def joined(parts: Sequence[mx.array]) -> mx.array:
    return mx.concatenate(list(parts)) if len(parts) > 1 else parts[0]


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
        self._bonus: float = projections[0].effort_bonus
        self.costs: list[Cost] = [each.cost for each in projections]
        self.routed = len(projections[0].shape) > 2

    def __call__(
        self,
        rows: Rows,
        x: mx.array,
        residual: mx.array | None = None,
        experts: mx.array | None = None,
    ) -> Sequence[mx.array]:
        """The result, and the counts of rows read."""
        effort = min(rows.effort + self._bonus, 1.0)
        return self._shared.run(x, experts, effort, residual, rows.steady)


class FusedAttention:
    """Its two products, and what MLX does between them for each sequence."""

    def __init__(self, module: Any, norm: Any) -> None:
        self._heads, self._kv_heads, self._scale = module.n_heads, module.n_kv_heads, module.scale
        self._dtype = getattr(module.v_proj, "dtype", None) or mx.float32
        self.qkv = FusedProduct([module[f"{name}_proj"] for name in "qkv"], norm, dtype=self._dtype)
        self.output = FusedProduct([module.o_proj])
        self._size = module.q_proj.projection.shape[0] // self._heads
        self._rope = module.rope
        self._growing = module if hasattr(module, "query_scale") else None
        norms = [module[name] for name in ("q_norm", "k_norm") if name in module]
        self._head_norms = [(each.weight.astype(self._dtype), each.eps) for each in norms]
        mx.eval(self._head_norms)

    def attend(self, qkv: mx.array, batch: int, length: int, cache: Any, mask: Any) -> mx.array:
        """From a sequence's rows of `qkv` to `[rows, heads, 1, size]`."""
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
        growing = self._growing
        if growing and (isinstance(offset, mx.array) or offset + length > growing.period):
            q = (q * growing.query_scale(offset, length)).astype(self._dtype)
        if cache is not None:
            k, v = cache.update_and_fetch(k, v)
        mixed = scaled_dot_product_attention(q, k, v, cache, self._scale, mask)
        return mixed if length == 1 else mixed.swapaxes(1, 2).reshape(-1, heads, 1, self._size)


class FusedFeedForward:
    def __init__(self, module: Any, norm: Any) -> None:
        self.up = FusedProduct([module.gate_proj, module.up_proj], norm, gated=True)
        self.down = FusedProduct([module.down_proj])

    def __call__(self, rows: Rows, h: mx.array) -> Sequence[mx.array]:
        """`h` with this step added, and the rows that `up` and `down` read."""
        x, read_up = self.up(rows, h)
        h, read_down = self.down(rows, x, h)
        return h, read_up, read_down


class FusedExperts(FusedFeedForward):
    """A router, and the experts that it picks for each token."""

    def __init__(self, module: Any, norm: Any) -> None:
        super().__init__(module.switch_mlp, None)
        self._norm, self._router, self._picks = norm, module.gate, module.num_experts_per_tok

    def __call__(self, rows: Rows, h: mx.array) -> Sequence[mx.array]:
        normed, picked, shares = zip(*map(self._route, rows.apart(h)), strict=True)
        experts = joined(picked).flatten()
        x, read_up = self.up(rows, joined(normed), experts=experts)
        y, read_down = self.down(rows, x, experts=experts)
        parts = zip(rows.apart(y.reshape(len(h), self._picks, -1)), shares, strict=True)
        mixed = joined([(part * share[..., None]).sum(axis=1) for part, share in parts])
        return h + mixed, read_up, read_down

    def _route(self, h: mx.array) -> tuple[mx.array, mx.array, mx.array]:
        x = self._norm(h)
        scores = self._router(x)
        picked = mx.argpartition(-scores, self._picks - 1)[:, : self._picks]
        return x, picked, mx.softmax(mx.take_along_axis(scores, picked, -1), -1, precise=True)


class Span(NamedTuple):
    """All from one attention to the next, or to the logits. No cache takes part in it."""

    output: FusedProduct
    feed_forward: FusedFeedForward
    following: FusedProduct

    @property
    def products(self) -> list[FusedProduct]:
        return [self.output, self.feed_forward.up, self.feed_forward.down, self.following]

    def __call__(self, rows: Rows, mixed: mx.array, h: mx.array) -> list[mx.array]:
        """The residual, the last product's result, and the rows that each product read."""
        h, read_first = self.output(rows, mixed, h)
        h, *read_between = self.feed_forward(rows, h)
        y, read_last = self.following(rows, h)
        return [h, y, read_first, *read_between, read_last]
