"""The block types that most GGUF files are made of.

Each function gives one block's values in order, some lanes at a time. The numbers in it are the
places of the block's fields, in bytes.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from effort.backends.cpu import halves, simd
from effort.backends.cpu.flow import Pointer, loop
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.simd import Vec
from effort.backends.cpu.unpacking.groups import small_float
from effort.io.arrays import U16

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _half(at: Pointer) -> Vec:
    return halves.widen(at.view("u2").load())


def _float(whole: Vec) -> Vec:
    return whole.to("i4").to("f4")


def _nibbles(at: Pointer) -> Vec:
    """32 codes: the low halves of 16 bytes, and then the high."""
    data = at.load(16)
    return simd.concatenate([data & 15, data >> 4])


def _q8_0(block: Pointer) -> Iterator[Vec]:
    yield _float((block + 2).view("i1").load(32)) * _half(block)


def _q4_or_q5(block: Pointer, bits: int, has_minimum: bool) -> Iterator[Vec]:
    at = block + (4 if has_minimum else 2)
    codes = _nibbles(at if bits == 4 else at + 4).to("u4")
    if bits == 5:
        fifth = simd.full(32, at.view("u4").load(), "u4") >> simd.constant(range(32), "u4")
        codes |= (fifth & 1) << 4
    if has_minimum:
        yield _float(codes) * _half(block) + _half(block + 2)
    else:
        yield _float(codes - (1 << bits - 1)) * _half(block)


def _two_bits(at: Pointer, part: int) -> Vec:
    """Of the 16 parts of a block, each of 16 values."""
    return (at + part // 8 * 32 + part % 2 * 16).load(16) >> part % 8 // 2 * 2 & 3


def _q2_k(block: Pointer) -> Iterator[Vec]:
    for part in range(16):
        scale = _float(block[part] & 15) * _half(block + 80)
        minimum = _float(block[part] >> 4) * _half(block + 82)
        yield _float(_two_bits(block + 16, part)) * scale - minimum


def _q3_k(block: Pointer) -> Iterator[Vec]:
    for part in range(16):
        low = block[96 + part % 8] >> part // 8 * 4 & 15
        high = block[104 + part % 4] >> part // 4 * 2 & 3
        scale = _float((low | high << 4) - 32) * _half(block + 108)
        third = (block + part % 2 * 16).load(16) >> part // 2 & 1
        yield (_float(_two_bits(block + 32, part) | third << 2) - 4.0) * scale


def _q4_k_or_q5_k(block: Pointer, bits: int) -> Iterator[Vec]:
    for part in range(8):
        scale, minimum = block[4 + part % 4], block[8 + part % 4]
        if part < 4:
            scale, minimum = scale & 63, minimum & 63
        else:
            low = block[8 + part]
            scale, minimum = low & 15 | scale >> 6 << 4, low >> 4 | minimum >> 6 << 4
        codes = (block + (16 if bits == 4 else 48) + part // 2 * 32).load(32) >> part % 2 * 4 & 15
        if bits == 5:
            codes |= ((block + 16).load(32) >> part & 1) << 4
        yield _float(codes) * (_float(scale) * _half(block)) - _float(minimum) * _half(block + 2)


def _q6_k(block: Pointer) -> Iterator[Vec]:
    for part in range(16):
        low = (block + part // 8 * 64 + part % 4 * 16).load(16) >> part % 8 // 4 * 4 & 15
        scale = _float(block.view("i1")[192 + part]) * _half(block + 208)
        yield (_float(low | _two_bits(block + 128, part) << 4) - 32.0) * scale


def _iq4_levels(at: Pointer) -> Vec:
    codes, levels = _nibbles(at), simd.full(32, 0, "i1")
    for code, level in enumerate(_IQ4_LEVELS):
        levels = simd.where(codes.equals(code), levels.like(level), levels)
    return _float(levels)


def _iq4_nl(block: Pointer) -> Iterator[Vec]:
    yield _iq4_levels(block + 2) * _half(block)


def _iq4_xs(block: Pointer) -> Iterator[Vec]:
    for part in range(8):
        low = block[4 + part // 2] >> part % 2 * 4 & 15
        high = block.view("u2")[1] >> part * 2 & 3
        yield _iq4_levels(block + 8 + part * 16) * (_float((low | high << 4) - 32) * _half(block))


def _mxfp4(block: Pointer) -> Iterator[Vec]:
    power = (block[0] << 23).to("u4").view("f4")
    yield small_float(_nibbles(block + 1).to("u2"), "e2m1") * power


def _nvfp4(block: Pointer) -> Iterator[Vec]:
    for part in range(4):
        code = block[part] & 0x7F
        scale = simd.where(block[part].equals(0x7F), code.like(0), code)
        data = (block + 4 + part * 8).load(8)
        values = small_float(simd.concatenate([data & 15, data >> 4]).to("u2"), "e2m1")
        yield values * (halves.widen((scale << 7).to("u2")) * 2.0**8)


def _tq1_0(block: Pointer) -> Iterator[Vec]:
    """A byte is a fraction of 256, whose digits in base 3 are the codes."""
    for start, count, digits in ((0, 32, 5), (32, 16, 5), (48, 4, 4)):
        for digit in range(digits):
            rest = (block + start).load(count).to("u2") * 3**digit & 255
            yield (_float(rest * 3 >> 8) - 1.0) * _half(block + 52)


def _tq2_0(block: Pointer) -> Iterator[Vec]:
    for part in range(16):
        yield (_float(_two_bits(block, part)) - 1.0) * _half(block + 64)


TYPES: dict[str, Callable[[Pointer], Iterator[Vec]]] = {
    "Q8_0": _q8_0,
    "Q4_0": partial(_q4_or_q5, bits=4, has_minimum=False),
    "Q4_1": partial(_q4_or_q5, bits=4, has_minimum=True),
    "Q5_0": partial(_q4_or_q5, bits=5, has_minimum=False),
    "Q5_1": partial(_q4_or_q5, bits=5, has_minimum=True),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": partial(_q4_k_or_q5_k, bits=4),
    "Q5_K": partial(_q4_k_or_q5_k, bits=5),
    "Q6_K": _q6_k,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
    "TQ1_0": _tq1_0,
    "TQ2_0": _tq2_0,
}


@Kernel
def _decode(
    _: Task, blocks: Pointer, count: Vec, out: Pointer, *, kind: str, size: int, values: int
) -> None:
    for number in loop(count):
        place = out + number * values
        for part in TYPES[kind](blocks + number * size):
            place.store(halves.narrow(part))
            place += part.lanes


def decode(kind: str, blocks: np.ndarray, out: np.ndarray) -> None:
    """`blocks` has a block's bytes in each row."""
    count, size = blocks.shape
    _decode(blocks, count, out.view(U16), kind=kind, size=size, values=out.size // count).run()
