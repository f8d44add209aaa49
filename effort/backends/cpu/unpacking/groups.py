"""Codes packed from the lowest bit up, with a scale for each group: MLX's modes, FP8 and MXFP4."""

import numpy as np

from effort.backends.cpu import halves, simd
from effort.backends.cpu.flow import Pointer, loop
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.simd import Vec
from effort.io.arrays import U16

_LANES = 32
# The bits of each small float: of its exponent, and of its fraction.
_FLOATS = {"e2m1": (2, 1), "e4m3": (4, 3), "e5m2": (5, 2)}


def _codes(packed: Pointer, lanes: int, bits: int) -> Vec:
    data = packed.load(lanes * bits // 8)
    places, shifts = np.divmod(np.arange(lanes) * bits, 8)
    window = data.pick(places.tolist()).to("u2")
    if 8 % bits:  # some codes go on in the next byte
        window |= data.pick(np.minimum(places + 1, data.lanes - 1).tolist()).to("u2") << 8
    return window >> simd.constant(shifts, "u2") & (1 << bits) - 1


def small_float(codes: Vec, kind: str) -> Vec:
    """Moved to a half's places, a small float lacks only the difference between their biases."""
    exponent, fraction = _FLOATS[kind]
    size = exponent + fraction
    magnitude = codes & (1 << size) - 1
    half = codes >> size << 15 | magnitude << 10 - fraction
    values = halves.widen(half) * 2.0 ** (16 - 2 ** (exponent - 1))
    if kind == "e2m1":
        return values
    finite = magnitude < (0x7F if kind == "e4m3" else 0x7C)
    return simd.where(finite, values, float("inf"))


@Kernel
def _decode(
    _: Task,
    packed: Pointer,
    scales: Pointer,
    biases: Pointer,
    count: Vec,
    out: Pointer,
    *,
    kind: str,
    bits: int,
    group: int,
) -> None:
    lanes = min(group, _LANES)
    for number in loop(count):
        for start in range(0, group, lanes):
            first = number * group + start
            codes = _codes(packed + first * bits // 8, lanes, bits)
            if kind == "affine":
                values = codes.to("i4").to("f4") * scales[number] + biases[number]
            else:
                values = small_float(codes, kind) * scales[number]
            (out + first).store(halves.narrow(values))


def decode(
    kind: str,
    bits: int,
    packed: np.ndarray,
    scales: np.ndarray,
    biases: np.ndarray | None,
    out: np.ndarray,
) -> None:
    """`kind` is a small float, or "affine": whole numbers, which have `biases`.

    Each fp32 scale is for an equal group of `out`'s values, a power of two of them.
    """
    group = out.size // scales.size
    assert packed.nbytes * 8 == out.size * bits and group * scales.size == out.size
    assert biases is None or biases.size == scales.size
    arguments = scales, scales if biases is None else biases, scales.size, out.view(U16)
    _decode(packed.view("u1"), *arguments, kind=kind, bits=bits, group=group).run()
