"""Keeping a KV cache right under longrope, which has one rope for short texts and one for long.

The choice depends on the whole text's length. So when a text grows past the switch, or is cut
back below it, all that the cache holds is stale and has to be prefilled again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from effort.errors import EffortError
from effort.runtime.model.rope import Rope


def switch_of(model: Any) -> int | None:
    """The length of the longest short text, if the model tells short from long."""
    ropes = (module.rotation for module in model.modules() if isinstance(module, Rope))
    return next((int(each.steady_length) for each in ropes if each.kind == "longrope"), None)


def prepare(model: Any, tokens: mx.array, cache: Sequence[Any] | None) -> None:
    """Prefill the cache again if `tokens` take its text across the switch.

    The first layer's cache remembers the text, so its copies do too.
    """
    if not (model.rope_switch and cache):
        return
    first, switch = cache[0], model.rope_switch
    held = np.asarray(first.offset)
    long = held + tokens.shape[1] > switch
    text, was_long = getattr(first, "longrope", ([], held > switch))
    single = tokens.shape[0] == 1 and not held.ndim
    text = [*text[:held], *np.asarray(tokens)[0].tolist()] if single else []
    if ((held > 0) & (long != was_long)).any():
        if len(text) != held.max() + tokens.shape[1] or not all(c.is_trimmable() for c in cache):
            raise EffortError(
                f"this model's longrope changes past {switch} tokens, and a batch or a saved or "
                "quantized cache cannot follow: read the text again, alone and with a new cache"
            )
        for layer in cache:
            layer.trim(int(held))
        # In one chunk, whose length chooses the rope.
        model.route.with_layer_caches(mx.array([text]), cache, logits=False)
        for layer in cache:
            layer.trim(tokens.shape[1])
    if single:
        first.longrope = text, long
