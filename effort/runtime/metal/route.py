"""The route on Metal: fused steps, which all the sequences of a pass share, and mlx-lm's caches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from effort.families.config import is_generic, windows
from effort.runtime.metal.steps import (
    CannotFuse,
    FusedAttention,
    FusedExperts,
    FusedFeedForward,
    FusedProduct,
    Pass,
    Segment,
    joined,
)
from effort.runtime.model.graph_route import GraphRoute
from effort.runtime.model.meter import Meter
from effort.runtime.model.route import Feed, Logits, Route


def choose(model: Any) -> Route:
    try:
        return MetalRoute(model)
    except CannotFuse as reason:
        return GraphRoute(model, str(reason))


class MetalRoute(GraphRoute):
    def __init__(self, model: Any) -> None:
        super().__init__(model, "")
        if is_generic(model.config):
            raise CannotFuse(f"the Metal route does not know the layers of {model.model_type}")
        self._steps: list[Callable[[Pass, mx.array], mx.array]] = []
        for layer, (block, window) in enumerate(
            zip(model.layers, windows(model.config), strict=True)
        ):
            kind = FusedExperts if "switch_mlp" in block.mlp else FusedFeedForward
            self._steps += [
                FusedAttention(block.self_attn, block.input_layernorm, layer, window),
                kind(block.mlp, block.post_attention_layernorm),
            ]
        self._embed = model.model.embed_tokens
        head = model.get("lm_head", self._embed.get("head"))
        self._head = FusedProduct([head], model.model.norm)

    def describe(self) -> str:
        return (
            "Metal's, with two launches for each product and the steps around it, because the "
            "model is a Llama-like decoder in Planes or Fitted"
        )

    def reply(self, feeds: Sequence[Feed], effort: float) -> list[Logits]:
        run = Pass([Segment(feed.tokens, feed.cache.layers) for feed in feeds], effort, steady=True)
        return self._logits(run, [feed.meter for feed in feeds])

    def with_layer_caches(
        self, tokens: mx.array, cache: Any, logits: bool = True, **options: Any
    ) -> mx.array | None:
        if any(value is not None for value in options.values()):
            return super().with_layer_caches(tokens, cache, logits, **options)
        dial, caches = self.model.dial, cache or [None] * len(self.model.layers)
        run = Pass([Segment(tokens, caches)], dial.effort, steady=False)
        if not logits:
            self._read(run)
            return None
        return self._logits(run, [dial.meter])[0].reshape(*tokens.shape, -1)

    def _read(self, run: Pass) -> mx.array:
        h = self._embed(joined([each.tokens.flatten() for each in run.segments]))
        for step in self._steps:
            h = step(run, h)
        return h

    def _logits(self, run: Pass, meters: Sequence[Meter | None]) -> list[mx.array]:
        logits = self._head(run, self._read(run))
        for meter, rows in zip(meters, itertools.pairwise(run.edges), strict=True):
            if meter:
                for counts in run.counts.values():
                    meter.add_share(counts, slice(*rows), run.edges[-1])
        return run.apart(logits)
