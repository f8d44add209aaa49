"""GGUF's codebook: llama.cpp's K-quants, and its types of 32 where 256 does not divide a width."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from effort.formats.grid import Grid
from effort.quantize.codebooks.groups import Fields, Groups, GroupType

_ROOM_FOR_Q4_K = 4.7  # bits per weight: its own 4.5, and more for the sensitive matrices
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _dealt(bits: np.ndarray, run: int) -> np.ndarray:
    """Fields `[n, width]`, dealt to `run` bytes in turn until those are full, and so on."""
    width = bits.shape[1]
    return bits.reshape(-1, 8 // width, run, width).swapaxes(1, 2)


def _biased(bits: np.ndarray) -> np.ndarray:
    """Signed fields counted from their least value, which inverts the top bit."""
    return np.hstack([bits[:, :-1], ~bits[:, -1:]])


def _split(bits: np.ndarray, low: int, low_run: int, high_run: int) -> list[np.ndarray]:
    """Fields stored in two parts: the `low` bits, and the rest."""
    return [_dealt(bits[:, :low], low_run), _dealt(bits[:, low:], high_run)]


def _six_bit_pairs(f: Fields) -> list[np.ndarray]:
    """Q4_K's and Q5_K's 12 bytes. The last four groups' top bits lie above the first four's."""
    tops = [np.hstack([each[:4, :6], each[4:, 4:6]]) for each in (f.scales, f.biases)]
    return [f.scale, f.minimum, *tops, np.hstack([f.scales[4:, :4], f.biases[4:, :4]])]


# Each type's grid, and its block's bits in the order of the file.
_TYPES: dict[str, tuple[Grid, Callable[[Fields], list[np.ndarray]]]] = {
    "Q2_K": (
        Grid(0, 3, 16, 256, True, (0, 15)),
        lambda f: [
            np.c_[f.scales[:, :4], f.biases[:, :4]],
            _dealt(f.codes, 32),
            f.scale,
            f.minimum,
        ],
    ),
    "Q3_K": (
        Grid(-4, 3, 16, 256, False, (-32, 31)),
        lambda f: [
            *_split(_biased(f.codes), 2, 32, 32)[::-1],
            *_split(_biased(f.scales[:, :6]), 4, 8, 4),
            f.scale,
        ],
    ),
    "IQ4_XS": (
        Grid(-127, 113, 32, 256, False, (-32, 31), _IQ4_LEVELS),
        lambda f: [f.scale, *_split(_biased(f.scales[:, :6]), 4, 1, 1)[::-1], _dealt(f.codes, 16)],
    ),
    "Q4_K": (
        Grid(0, 15, 32, 256, True, (0, 63)),
        lambda f: [*_six_bit_pairs(f), _dealt(f.codes, 32)],
    ),
    "Q5_K": (
        Grid(0, 31, 32, 256, True, (0, 63)),
        lambda f: [*_six_bit_pairs(f), *_split(f.codes, 4, 32, 32)[::-1]],
    ),
    "Q6_K": (
        Grid(-32, 31, 16, 256, False, (-128, 127)),
        lambda f: [*_split(_biased(f.codes), 4, 64, 32), f.scales[:, :8], f.scale],
    ),
    "IQ4_NL": (
        Grid(-127, 113, 32, 32, table=_IQ4_LEVELS),
        lambda f: [f.scales, _dealt(f.codes, 16)],
    ),
    "Q4_0": (Grid(-8, 7, 32, 32), lambda f: [f.scales, _dealt(_biased(f.codes), 16)]),
    "Q4_1": (Grid(0, 15, 32, 32, True), lambda f: [f.scales, f.biases, _dealt(f.codes, 16)]),
    "Q5_0": (
        Grid(-16, 15, 32, 32),
        lambda f: [f.scales, *_split(_biased(f.codes), 4, 16, 1)[::-1]],
    ),
    "Q5_1": (
        Grid(0, 31, 32, 32, True),
        lambda f: [f.scales, f.biases, *_split(f.codes, 4, 16, 1)[::-1]],
    ),
    "Q8_0": (Grid(-127, 127, 32, 32), lambda f: [f.scales, f.codes]),
}


@dataclass(frozen=True)
class KQuants(Groups):
    """IQ4_XS answers better for its size than Q4_K, but llama.cpp runs it more slowly."""

    without: tuple[str, ...] = ()

    @classmethod
    def for_size(cls, bits: float) -> KQuants:
        """IQ4_XS is left out where Q4_K can take its place."""
        return cls(("IQ4_XS",) if bits >= _ROOM_FOR_Q4_K else ())

    def types(self, inputs: int) -> Mapping[str, GroupType]:
        block = 32 if inputs % 256 else 256
        names = (name for name, (grid, _) in _TYPES.items() if grid.block == block)
        return {name: _type(name) for name in (*names, "Q8_0") if name not in self.without}


@functools.cache
def _type(name: str) -> GroupType:
    grid, layout = _TYPES[name]
    return GroupType(grid, {"blocks": np.concatenate([b.ravel() for b in layout(Fields.of(grid))])})
