"""A route is the way that a loaded model runs. It is chosen once, and owns its buffers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self

import mlx.core as mx

from effort.runtime.model.meter import Meter

Logits = Any  # fp32 `[tokens, vocabulary]`, in NumPy or, from a lazy route, in MLX


class Unsupported(Exception):
    """Why a model has to take mlx-lm's graph."""


class Cache(Protocol):
    """One sequence's KV cache, in the form that its route needs."""

    @property
    def nbytes(self) -> int: ...

    def can_rewind(self, length: int) -> bool:
        """Whether it will still hold every token separately once it has `length` of them."""

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` tokens."""

    def copy(self) -> Self: ...


class Feed(NamedTuple):
    """One sequence's share of a pass over the model."""

    tokens: mx.array  # `[1, count]`
    cache: Any  # from the route's `new_cache`
    meter: Meter | None = None


class Route(Protocol):
    @property
    def lazy(self) -> bool:
        """Whether a pass returns before its results are ready, as on a GPU."""

    def describe(self) -> str:
        """Which route this is, and why the model takes it."""

    def new_cache(self) -> Cache: ...

    def cache_bytes(self, length: int) -> int:
        """The memory that a cache of so many tokens takes."""

    def prefill(self, feed: Feed, effort: float, logits: bool = False) -> Logits | None:
        """Prefill a chunk of a prompt. The head takes part only if `logits` are wanted."""

    def decode(self, feeds: Sequence[Feed], effort: float) -> list[Logits]:
        """Decode a few tokens of each sequence. No result depends on the other feeds."""

    def with_layer_caches(
        self, tokens: mx.array, cache: Any, logits: bool = True, **options: Any
    ) -> mx.array | None:
        """`model(tokens, cache)` as mlx-lm calls it: a batch, and its own cache for each layer."""

    def warm_up(self) -> None:
        """Compile what a prefill and a decode step will run."""
