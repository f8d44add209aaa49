"""The route on Metal: fused steps, which all the sequences of a pass share, and mlx-lm's caches."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.models.base import create_attention_mask

from effort.runtime import decoder
from effort.runtime.metal import steps
from effort.runtime.metal.steps import FusedMatmul, Rows, Span, UnfusedHead, joined
from effort.runtime.model.graph_route import GraphRoute
from effort.runtime.model.meter import Costs, Meter
from effort.runtime.model.route import Feed, Logits

COMPILED_KINDS = 16  # of passes, cached. Each holds a copy of the source for every launch


class Segment(NamedTuple):
    """One caller's share of a pass."""

    tokens: mx.array  # `[batch, length]`
    caches: Sequence[Any]  # mlx-lm's, or None, for each layer
    meter: Meter | None


class MetalRoute(GraphRoute):
    def __init__(self, model: Any) -> None:
        super().__init__(model, "")
        found = decoder.read(model, steps.Linear.of)
        if found.logit_cap or found.learned_positions is not None:
            raise decoder.no_step("learned positions, or a soft cap on the logits")
        self._embed, self._embedding_scale = found.embeddings, found.embedding_scale
        self._logit_scale, self._windows = found.logit_scale, [a.window for a in found.attentions]
        scale = found.residual_scale
        self._attentions = [steps.FusedAttention(each, scale) for each in found.branches[::2]]
        between = [steps.feed_forward(each, scale) for each in found.branches[1::2]]
        last = [*(each.qkv for each in self._attentions[1:]), steps.head(found.head, found.norm)]
        self._spans = list(map(Span, (each.output for each in self._attentions), between, last))
        self._embeds_late = self.lazy and isinstance(getattr(self._embed, "weight", 0), np.memmap)
        matmuls = [self._attentions[0].qkv, *(m for span in self._spans for m in span.matmuls)]
        self._costs, compiling = _by_kind(matmuls), functools.partial(_compile, self._spans)
        self._compiled = functools.lru_cache(COMPILED_KINDS)(compiling)

    def describe(self) -> str:
        return (
            "Metal's, with two launches for each matmul and the steps around it, because it "
            f"knows the layers of {self.model.model_type}, and takes their format"
        )

    def decode(self, feeds: Sequence[Feed], effort: float) -> list[Logits]:
        segments = [Segment(feed.tokens, feed.cache.layers, feed.meter) for feed in feeds]
        return self._run(segments, effort, batch_invariant=True)

    def with_layer_caches(
        self, tokens: mx.array, cache: Any, logits: bool = True, **options: Any
    ) -> mx.array | None:
        if any(value is not None for value in options.values()):
            return super().with_layer_caches(tokens, cache, logits, **options)
        dial, caches = self.model.dial, cache or [None] * len(self._spans)
        segment = Segment(tokens, caches, dial.meter if logits else None)
        # MLX computes only what is asked for, so a head whose result is dropped costs nothing.
        (result,) = self._run([segment], dial.effort, batch_invariant=tokens.shape[1] == 1)
        return result.reshape(*tokens.shape, -1) if logits else None

    def _run(
        self, segments: Sequence[Segment], effort: float, batch_invariant: bool
    ) -> list[mx.array]:
        edges = (0, *itertools.accumulate(each.tokens.size for each in segments))
        rows = Rows(edges, effort, batch_invariant)
        if self._embeds_late:
            # The GPU may still be working on the tokens. The graph is built meanwhile, on a blank.
            h = mx.array(np.empty((edges[-1], self._embed.weight.shape[1]), np.float32))
            logits, rows_read = self._graph(segments, rows, h)
            tokens = np.concatenate([np.asarray(each.tokens).ravel() for each in segments])
            np.asarray(h)[:] = self._embed.weight[tokens]
        else:
            h = self._embed(joined([each.tokens.flatten() for each in segments]))
            logits, rows_read = self._graph(segments, rows, h)
        for places, costs in self._costs:
            counts = [rows_read[at] for at in places]
            for segment, own in zip(segments, itertools.pairwise(edges), strict=True):
                if segment.meter:
                    segment.meter.add_share(counts, costs, slice(*own), edges[-1])
        return rows.apart(logits)

    def _graph(
        self, segments: Sequence[Segment], rows: Rows, h: mx.array
    ) -> tuple[mx.array, list[mx.array]]:
        """The logits, and the rows that each matmul read. Nothing here may evaluate `h`."""
        masks = {
            window: [
                create_attention_mask(tokens, caches[self._windows.index(window)], window)
                for tokens, caches, _ in segments
            ]
            for window in set(self._windows)
        }
        # Prefill chunks come in too many lengths to compile for each.
        spans = self._compiled(rows) if rows.batch_invariant else _bound(self._spans, rows)
        h = _times(h, self._embedding_scale)
        y, *rows_read = self._attentions[0].qkv(rows, h)
        for layer, (attention, span) in enumerate(zip(self._attentions, spans, strict=True)):
            parts = zip(rows.apart(y), segments, masks[self._windows[layer]], strict=True)
            mixed = [
                attention.attend(qkv, tokens.shape, caches[layer], mask)
                for qkv, (tokens, caches, _), mask in parts
            ]
            h, y, *read = span(joined(mixed), h)
            rows_read += read
        return _times(y, self._logit_scale), rows_read


def _times(x: mx.array, scale: float) -> mx.array:
    return x if scale == 1 else x * scale


def _bound(spans: Sequence[Span], rows: Rows) -> list[Callable[..., list[mx.array]]]:
    return [functools.partial(span.run, rows) for span in spans]


def _compile(spans: Sequence[Span], rows: Rows) -> list[Callable[..., list[mx.array]]]:
    """One call then replays the eight launches of a span, with no Python between them."""
    return list(map(mx.compile, _bound(spans, rows)))


def _by_kind(matmuls: Sequence[FusedMatmul | UnfusedHead]) -> list[tuple[list[int], Costs]]:
    """The places of the matmuls that a meter can add up together, and their costs."""
    kinds: dict[tuple[bool, bool], list[int]] = {}
    for at, matmul in enumerate(matmuls):
        kinds.setdefault((matmul.routed, matmul.costs[0].in_head), []).append(at)
    return [
        (places, Costs([cost for at in places for cost in matmuls[at].costs]))
        for places in kinds.values()
    ]
