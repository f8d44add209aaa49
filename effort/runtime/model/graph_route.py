"""The route that every model can take: mlx-lm's own graph and caches, a sequence at a time."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.generate import maybe_quantize_kv_cache
from mlx_lm.models.cache import KVCache, QuantizedKVCache, RotatingKVCache, make_prompt_cache

from effort.errors import EffortError
from effort.runtime import device
from effort.runtime.model import kvcache
from effort.runtime.model.route import Feed, Logits

_PROMPT_TOKENS = 16  # enough to take the path that prompts take


class KVQuantization(NamedTuple):
    """From `start` tokens on, the KV cache is held in `bits` per value."""

    bits: int
    group_size: int
    start: int

    def apply(self, layers: list[Any]) -> None:
        """mlx-lm cannot quantize a sliding window's layers, whose size is bounded anyway."""
        places = [at for at, layer in enumerate(layers) if isinstance(layer, KVCache)]
        whole = [layers[at] for at in places]
        maybe_quantize_kv_cache(whole, self.start, self.group_size, self.bits)
        for at, layer in zip(places, whole, strict=True):
            layers[at] = layer


@dataclass
class LayerCaches:
    """mlx-lm's cache objects, one for each layer."""

    layers: list[Any]

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    def can_rewind(self, length: int) -> bool:
        return all(
            length < layer.max_size
            if isinstance(layer, RotatingKVCache)
            else isinstance(layer, KVCache | QuantizedKVCache)
            for layer in self.layers
        )

    def rewind(self, length: int) -> None:
        for layer in self.layers:
            layer.trim(layer.offset - length)

    def copy(self) -> LayerCaches:
        return copy.deepcopy(self)


class GraphRoute:
    def __init__(self, model: Any, reason: str, kv: KVQuantization | None = None) -> None:
        self.model, self._reason, self._kv = model, reason, kv
        self.lazy: bool = model.device == mx.gpu

    def describe(self) -> str:
        return f"mlx-lm's graph, one sequence at a time, because {self._reason}"

    def new_cache(self) -> LayerCaches:
        return LayerCaches(make_prompt_cache(self.model))

    @functools.cached_property
    def _cache_size(self) -> kvcache.CacheSize:
        with mx.stream(self.model.device):
            return kvcache.CacheSize(self.model.config, kvcache.narrowed_layers(self.model))

    def cache_bytes(self, length: int) -> int:
        return self._cache_size.bytes_at(length)

    def prefill(self, feed: Feed, effort: float, logits: bool = False) -> Logits | None:
        result = None
        with device.within_working_set(self.model):
            if logits:
                mx.eval(result := self._alone(feed, effort))
            else:
                self.model.prefill(feed.tokens[0].tolist(), feed.cache.layers, effort)
                self._quantize(feed.cache)
        mx.clear_cache()
        return result

    def decode(self, feeds: Sequence[Feed], effort: float) -> list[Logits]:
        return [self._alone(feed, effort) for feed in feeds]

    def _alone(self, feed: Feed, effort: float) -> mx.array:
        with self.model.dial.turned(effort, feed.meter):
            logits = self.model(feed.tokens, cache=feed.cache.layers)[0]
        self._quantize(feed.cache)
        return logits

    def with_layer_caches(
        self, tokens: mx.array, cache: Any, logits: bool = True, **options: Any
    ) -> mx.array | None:
        if logits:
            return self.model.logits(tokens, cache, **options)
        return self.model.fill_caches(tokens, cache)

    def warm_up(self) -> None:
        # A GPU compiles only what it runs: a prefill, and a decode step that chooses its rows.
        passes = [(_PROMPT_TOKENS, 1.0), (1, 0.5)] if self.lazy else []
        for length, effort in [*passes, (1, self.model.effort)]:
            with self.model.dial.turned(effort):
                mx.eval(self.model(mx.zeros((1, length), mx.int32)))

    def check_quantizing(self) -> None:
        """Refuse now a quantized cache that would fail in the middle of a reply."""
        assert self._kv
        refusal = f"this model cannot take --kv-bits {self._kv.bits}"
        layers = make_prompt_cache(self.model)
        if not any(isinstance(layer, KVCache) for layer in layers):
            raise EffortError(
                f"{refusal}: each of its layers has a window or a state of fixed size"
            )
        self.model.prefill([0], layers)
        try:
            self._kv._replace(start=0).apply(layers)
            self.model.prefill([0], layers)
        except (ValueError, NotImplementedError) as error:
            size = self._kv.group_size
            raise EffortError(f"{refusal} with --kv-group-size {size}: {error}") from None

    def _quantize(self, cache: LayerCaches) -> None:
        if self._kv:
            self._kv.apply(cache.layers)
