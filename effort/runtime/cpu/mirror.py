"""The program's own copy of the caches that mlx-lm's functions pass to a model.

The kernels never touch MLX's memory, which arrays share with their copies. They work on the
mirror, and each pass's keys and values are then added to mlx-lm's caches in the usual way.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import KVCache, RotatingKVCache

from effort.runtime.cpu.cache import KeyValues
from effort.runtime.decoder import Decoder


class Mirrors:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._windows = decoder, [each.window for each in decoder.attentions]
        # By the first layer's cache: the mirror, and every layer's arrays as it left them.
        self._cached: weakref.WeakKeyDictionary[Any, tuple[KeyValues, list[Any]]]
        self._cached = weakref.WeakKeyDictionary()

    def take(self, layers: Sequence[Any], tokens: int) -> KeyValues | None:
        """A mirror of the layers, if so many tokens can be added to it. `give` it back."""
        mirror, arrays = self._cached.pop(layers[0], (None, []))
        length = getattr(layers[0], "offset", 0)
        for layer, window in zip(layers, self._windows, strict=True):
            if type(layer) not in (KVCache, RotatingKVCache) or layer.offset != length:
                return None
            if layer.keys is not None and (layer.keys.dtype != mx.float32 or len(layer.keys) > 1):
                return None
            drops = type(layer) is RotatingKVCache and length + tokens > layer.max_size
            if drops and (layer.keep or layer.max_size != window):
                return None
        unchanged = all(a is b for a, b in zip(arrays, _arrays(layers), strict=False))
        if mirror and unchanged and length <= mirror.length and mirror.can_rewind(mirror.length):
            mirror.rewind(length)
        if mirror and unchanged and length == mirror.length:
            return mirror
        return self._copied(layers)

    def _copied(self, layers: Sequence[Any]) -> KeyValues | None:
        mirror, length = KeyValues(self._decoder), layers[0].offset
        if any(length > getattr(layer, "max_size", length) for layer in layers):
            return None  # a ring, in an order of its own
        mirror.reserve(length)
        for number, layer in enumerate(layers if length else ()):
            mirror.write(number, np.stack([layer.keys, layer.values])[:, 0, :, :length])
        mirror.length = length
        return mirror

    def give(self, layers: Sequence[Any], mirror: KeyValues) -> None:
        """Add to the layers what the mirror has gained, in at most one pass."""
        for number, layer in enumerate(layers):
            keys, values = mirror.read(number, layer.offset)[:, None]
            layer.update_and_fetch(mx.array(keys), mx.array(values))
        arrays = _arrays(layers)
        mx.eval(arrays)
        self._cached[layers[0]] = mirror, arrays


def _arrays(layers: Sequence[Any]) -> list[Any]:
    return [array for layer in layers for array in (layer.keys, layer.values)]
