"""One sequence's KV cache, in NumPy arrays that the kernels write."""

from __future__ import annotations

import copy
import math

import numpy as np

from effort.backends.cpu.layers.attention import KEYS
from effort.backends.cpu.matmul import CHUNK_TOKENS
from effort.runtime.decoder import Decoder

_GROWTH = 1.5


def _whole_blocks(tokens: float) -> int:
    return math.ceil(tokens / KEYS) * KEYS


class KeyValues:
    """A layer with a window keeps a ring: the window, and room for the longest pass."""

    def __init__(self, decoder: Decoder) -> None:
        self.length = self._room = 0
        self._most, self._layers = list[float](), list[np.ndarray]()
        for each in decoder.attentions:
            ring = _whole_blocks(each.window + CHUNK_TOKENS) if each.window else math.inf
            self._most.append(ring)
            self._layers.append(np.empty((2, each.kv_heads, 0, each.size), np.float32))
        self._locate()

    def _locate(self) -> None:
        """`places` has each layer's address and capacity."""
        self.places = np.array([(each.ctypes.data, each.shape[2]) for each in self._layers])

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self._layers)

    def bytes_at(self, length: int) -> int:
        sizes = (2 * layer.shape[1] * layer.shape[3] * layer.itemsize for layer in self._layers)
        return int(
            sum(size * min(length, most) for size, most in zip(sizes, self._most, strict=True))
        )

    def can_rewind(self, length: int) -> bool:
        return length <= min(self._most)

    def rewind(self, length: int) -> None:
        self.length = length

    def copy(self) -> KeyValues:
        twin = copy.copy(self)
        twin._room, twin._layers = 0, list(self._layers)
        twin._resize(_whole_blocks(self.length), copying=True)
        return twin

    def reserve(self, length: int) -> None:
        if length > self._room:
            self._resize(_whole_blocks(max(length, self._room * _GROWTH)), copying=False)

    def _resize(self, room: int, copying: bool) -> None:
        try:
            for number, (old, most) in enumerate(zip(self._layers, self._most, strict=True)):
                capacity = int(min(room, most))
                if copying or capacity > old.shape[2]:
                    new = np.empty((*old.shape[:2], capacity, old.shape[3]), np.float32)
                    held = min(self.length, capacity)
                    new[:, :, :held], self._layers[number] = old[:, :, :held], new
            self._room = room
        finally:  # the kernels must never be left with the address of what was freed
            self._locate()

    def read(self, layer: int, start: int) -> np.ndarray:
        """`[keys or values, head, token, size]`, from `start` on."""
        held = self._layers[layer]
        return held.take(np.arange(start, self.length) % held.shape[2], axis=2)

    def write(self, layer: int, keys_and_values: np.ndarray) -> None:
        """Set a layer's keys and values, from the first token on."""
        held, length = self._layers[layer], keys_and_values.shape[2]
        kept = np.arange(max(length - held.shape[2], 0), length)
        held[:, :, kept % held.shape[2]] = keys_and_values[:, :, kept]
