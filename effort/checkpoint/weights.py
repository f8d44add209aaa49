"""A slot's data in a checkpoint, read only when it is asked for."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from effort.checkpoint.lazy import LazyTensor
from effort.checkpoint.pickles import Pickled
from effort.checkpoint.quantized.tensor import Quantized, flat_shape
from effort.errors import EffortError
from effort.io.arrays import BF16, Allocate, Spec, to_float32
from effort.io.tensorfile import Digest, Stored, as_bytes

Tensor = Stored | Pickled | Quantized | LazyTensor

Listed = tuple[dict[str, "Weight"], list[str]]  # weights by their plain names, and notes
_PIECE_BYTES = 4 << 20


@dataclass(frozen=True)
class Weight:
    """A slot's tensor, which reads in Hugging Face's row order, and its name in the source."""

    source_name: str
    tensor: Tensor
    interleaved_heads: int = 0

    @property
    def sources(self) -> list[Stored | Pickled | Quantized]:
        return self.tensor.sources() if isinstance(self.tensor, LazyTensor) else [self.tensor]

    @property
    def stored(self) -> list[Stored | Pickled]:
        """The tensors in the files: of a quantized weight, its codes first and then its scales."""
        return [
            part
            for source in self.sources
            for part in (source.packing.parts if isinstance(source, Quantized) else [source])
        ]

    @property
    def files(self) -> set[str]:
        return {part.path.name for part in self.stored}

    def is_empty(self) -> bool:
        """Whether its stored values or codes are all zero bytes. Usually one row is read."""
        first = self.stored[0].reshaped(flat_shape(self.stored[0].spec.shape))
        pieces = itertools.chain([first.rows(0, 1).read()], Weight("", first).scan())
        return not any(as_bytes(piece).any() for piece in pieces)

    def in_order(self) -> Weight:
        """The same, with a `tensor` that itself has Hugging Face's order. It reads with a copy."""
        heads, shape = self.interleaved_heads, self.tensor.spec.shape
        if not heads:
            return self
        if shape[0] % (2 * heads):
            raise EffortError(f"{self.source_name} has {shape[0]} rows, for {heads} heads")
        pairs = LazyTensor.of(self.tensor).reshape(heads, -1, 2, *shape[1:])
        return Weight(self.source_name, pairs.swapaxes(1, 2).reshape(shape))

    def rows(self, start: int, stop: int) -> Weight:
        """Not for q and k in Mistral's layout, which are read whole."""
        return replace(self, tensor=self.tensor.rows(start, stop))

    def read(self, allocate: Allocate = np.empty, digest: Digest | None = None) -> np.ndarray:
        if not self.interleaved_heads:
            return self.tensor.read(allocate, digest)
        array = self.tensor.read(allocate)
        pairs = len(array) // self.interleaved_heads // 2
        for head in as_bytes(array).reshape(self.interleaved_heads, -1):
            head[:] = head.reshape(pairs, 2, -1).swapaxes(0, 1).reshape(-1)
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
