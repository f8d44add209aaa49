"""A slot's data in a checkpoint, read only when it is asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from effort.checkpoint.deferred import Deferred
from effort.io.arrays import BF16, Allocate, Spec, to_float32
from effort.io.tensorfile import Digest, as_bytes

if TYPE_CHECKING:
    from effort.checkpoint.pickles import Pickled
    from effort.io.tensorfile import Stored

_PIECE_BYTES = 4 << 20


@dataclass(frozen=True)
class Weight:
    """It reads in Hugging Face's row order."""

    source_name: str
    tensor: Stored | Pickled | Deferred
    interleaved_heads: int = 0

    @property
    def files(self) -> set[str]:
        parts = self.tensor.sources() if isinstance(self.tensor, Deferred) else [self.tensor]
        return {part.path.name for part in parts}

    def rows(self, start: int, stop: int) -> Weight:
        """Not for q and k in Mistral's layout, which are read whole."""
        return replace(self, tensor=self.tensor.rows(start, stop))

    def read(self, allocate: Allocate = np.empty, digest: Digest | None = None) -> np.ndarray:
        if not self.interleaved_heads:
            return self.tensor.read(allocate, digest)
        dtype, shape = self.tensor.spec
        heads, pairs = self.interleaved_heads, shape[0] // self.interleaved_heads // 2
        array = allocate(shape, dtype)
        paired = as_bytes(self.tensor.read()).reshape(heads, pairs, 2, -1)
        as_bytes(array).reshape(heads, 2, pairs, -1)[:] = paired.swapaxes(1, 2)
        if digest is not None:
            digest.update(as_bytes(array).data)
        return array

    def scan(self) -> Iterator[np.ndarray]:
        """The values, a few rows at a time. Tensors of one shape are cut alike."""
        shape = self.tensor.spec.shape
        if len(shape) < 2:
            yield self.read()
            return
        step = max(_PIECE_BYTES // max(Spec(BF16, shape[1:]).nbytes, 1), 1)
        for start in range(0, shape[0], step):
            yield self.rows(start, start + step).read()


def are_tied(head: Weight, embeddings: Weight, here: Callable[..., bool]) -> bool:
    """As in transformers, a stored head that differs is used, whatever the config says.

    Until both are `here`, on this machine, it counts as different.
    """
    if head.tensor is embeddings.tensor:
        return True
    return here(head, embeddings) and same_values(head, embeddings)


def same_values(one: Weight, other: Weight) -> bool:
    """In whatever types they are stored."""
    return one.tensor.spec.shape == other.tensor.spec.shape and all(
        (a.dtype == b.dtype and np.array_equal(as_bytes(a), as_bytes(b)))
        or np.array_equal(to_float32(a), to_float32(b))
        for a, b in zip(one.scan(), other.scan(), strict=True)
    )
