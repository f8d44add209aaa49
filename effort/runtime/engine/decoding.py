"""The tokens that follow a prompt: one per pass over the model, or several by drafting."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.generate import maybe_quantize_kv_cache
from mlx_lm.models.cache import KVCache

from effort.runtime.engine.prompts import Cache, can_rewind, rewind
from effort.runtime.engine.sampling import Sampler

Picks = Iterator[tuple[int, Any]]  # each token, with the logits that it came from


class KVQuantization(NamedTuple):
    """From `start` tokens on, the KV cache is held in `bits` per value."""

    bits: int
    group_size: int
    start: int

    def apply(self, cache: Cache) -> None:
        """mlx-lm cannot quantize a sliding window's layers, whose size is bounded anyway."""
        places = [at for at, layer in enumerate(cache) if isinstance(layer, KVCache)]
        whole = [cache[at] for at in places]
        maybe_quantize_kv_cache(whole, self.start, self.group_size, self.bits)
        for at, layer in zip(places, whole, strict=True):
            cache[at] = layer


@dataclass
class Decoder:
    """`cache` holds the `position` tokens before the one that decoding starts from."""

    model: Any
    cache: Cache
    position: int
    sampler: Sampler
    kv: KVQuantization | None = None
    drafted: int = 0
    accepted: int = 0

    def _logits(self, tokens: mx.array) -> mx.array:
        logits = self.model(tokens, cache=self.cache)
        if self.kv:
            self.kv.apply(self.cache)
        return logits

    def _step(self, token: mx.array) -> tuple[mx.array, Any]:
        picked = self.sampler.pick(self._logits(token), token, self.position)
        self.position += 1
        if self.sampler.lazy:
            mx.async_eval(picked[0])
        return picked

    def plain(self, last: int, count: int) -> Picks:
        token, logits = self._step(mx.array([[last]]))
        for left in reversed(range(count)):
            # A GPU is given its next token's work before we wait for this one.
            ahead = self._step(token) if left and self.sampler.lazy else None
            yield int(token.item()), logits  # type: ignore[arg-type]
            if left:
                token, logits = ahead or self._step(token)

    def drafting(self, last: int, count: int, effort: float, at_once: int) -> Picks:
        """The tokens of `plain`. Drafts made at `effort` are checked `at_once` in one pass."""
        end = self.position + count
        picks = self.plain(last, 1)  # the first token waits for no draft
        while True:
            for last, logits in picks:
                yield last, logits
            if not (left := end - self.position):
                return
            size = min(at_once, left - 1)
            if size and can_rewind(self.cache, self.position + size + 1):
                picks = self._checked(self._draft(last, effort, size))
            else:  # the last token, or a sliding window that is full
                picks = self.plain(last, left)

    def _draft(self, last: int, effort: float, size: int) -> list[mx.array]:
        start, tokens = self.position, [mx.array([[last]])]
        with self.model.dial.turned(effort):
            for _ in range(size):
                tokens.append(self._step(tokens[-1])[0])
        self._rewind(start)
        return tokens

    def _checked(self, tokens: list[mx.array]) -> Picks:
        """The drafts up to the first wrong one, and the right token after them."""
        start, logits = self.position, self._logits(mx.concatenate(tokens, axis=1))
        self.drafted += len(tokens) - 1
        for place, fed in enumerate(tokens):
            picked, row = self.sampler.pick(logits[:, place : place + 1], fed, start + place)
            token = int(picked.item())  # type: ignore[arg-type]
            agreed = place + 1 < len(tokens) and token == tokens[place + 1].item()
            self.accepted += agreed
            yield token, row
            if not agreed:
                self._rewind(start + place + 1)
                return

    def _rewind(self, position: int) -> None:
        rewind(self.cache, position)
        self.position = position
