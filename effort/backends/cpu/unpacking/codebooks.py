"""GGUF's types of one to three bits, in which a code names a row of a table of 4 or 8 values.

Each function gives 8 values at a time. Its numbers are the places of the block's fields, in bytes.
"""

from collections.abc import Callable, Iterator

import numpy as np

from effort.backends.cpu import halves, simd
from effort.backends.cpu.flow import Pointer, loop
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.simd import Vec
from effort.io.arrays import U16

_SHIFT = 0.125  # of the one-bit types' values, up or down


def _half(at: Pointer) -> Vec:
    return halves.widen(at.view("u2").load())


def _odd(step: Vec) -> Vec:
    return (step * 2 + 1).to("f4")


def _signed(values: Vec, bits: Vec) -> Vec:
    flips = simd.full(8, bits, "u4") >> simd.constant(range(8), "u4") << 31
    return (values.view("u4") ^ flips).view("f4")


def _with_parity(bits: Vec) -> Vec:
    """Seven signs are stored, and the eighth makes the negative ones even."""
    folded = bits = bits & 127
    for shift in (4, 2, 1):
        folded ^= folded >> shift
    return bits | (folded & 1) << 7


def _row(table: Pointer, code: Vec) -> Vec:
    return (table + code * 8).load(8)


def _two_rows(table: Pointer, codes: list[Vec]) -> Vec:
    return simd.concatenate([(table + code * 4).load(4) for code in codes])


def _nibble(at: Pointer, number: int) -> Vec:
    return at[number // 2] >> number % 2 * 4 & 15


def _iq2_xxs(block: Pointer, table: Pointer) -> Iterator[Vec]:
    for n in range(32):
        group = block + 2 + n // 4 * 8
        word = group.view("u4")[1]
        values = _row(table, group[n % 4]) * (_half(block) * _odd(word >> 28) * 0.125)
        yield _signed(values, _with_parity(word >> n % 4 * 7))


def _iq2_xs(block: Pointer, table: Pointer) -> Iterator[Vec]:
    for n in range(32):
        word, scale = block.view("u2")[1 + n], _half(block) * _odd(_nibble(block + 66, n // 2))
        yield _signed(_row(table, word & 511) * (scale * 0.125), _with_parity(word >> 9))


def _iq2_s(block: Pointer, table: Pointer) -> Iterator[Vec]:
    for n in range(32):
        code = block[2 + n] | (block[66 + n // 4] >> n % 4 * 2 & 3) << 8
        scale = _half(block) * _odd(_nibble(block + 74, n // 2)) * 0.125
        yield _signed(_row(table, code) * scale, block[34 + n])


def _iq3_xxs(block: Pointer, table: Pointer) -> Iterator[Vec]:
    for n in range(32):
        word = (block + 66).view("u4")[n // 4]
        values = _two_rows(table, [block[2 + 2 * n], block[3 + 2 * n]])
        scale = _half(block) * _odd(word >> 28) * 0.25
        yield _signed(values * scale, _with_parity(word >> n % 4 * 7))


def _iq3_s(block: Pointer, table: Pointer) -> Iterator[Vec]:
    for n in range(32):
        codes = [block[2 + m] | (block[66 + m // 8] >> m % 8 & 1) << 8 for m in (2 * n, 2 * n + 1)]
        scale = _half(block) * _odd(_nibble(block + 106, n // 4))
        yield _signed(_two_rows(table, codes) * scale, block[74 + n])


def _shifted(values: Vec, down: Vec) -> Vec:
    return values + (down * -2 + 1).to("f4") * _SHIFT


def _iq1_s(block: Pointer, table: Pointer) -> Iterator[Vec]:
    for n in range(32):
        word = block.view("u2")[17 + n // 4]
        values = _row(table, block[2 + n] | (word >> n % 4 * 3 & 7) << 8)
        yield _shifted(values, word >> 15) * (_half(block) * _odd(word >> 12 & 7))


def _iq1_m(block: Pointer, table: Pointer) -> Iterator[Vec]:
    words = [block.view("u2")[24 + n] for n in range(4)]
    bits = words[0] >> 12  # the block's scale is in the top four bits of each
    for n in range(1, 4):
        bits |= words[n] >> 12 << 4 * n
    for n in range(32):
        high = _nibble(block + 32, n)
        scale = halves.widen(bits.to("u2")) * _odd(words[n // 8] >> n % 8 // 2 * 3 & 7)
        yield _shifted(_row(table, block[n] | (high & 7) << 8), high >> 3) * scale


TYPES: dict[str, Callable[[Pointer, Pointer], Iterator[Vec]]] = {
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
}


@Kernel
def _decode(
    _: Task, blocks: Pointer, count: Vec, table: Pointer, out: Pointer, *, kind: str, size: int
) -> None:
    for number in loop(count):
        for n, part in enumerate(TYPES[kind](blocks + number * size, table)):
            (out + number * 256 + n * 8).store(halves.narrow(part))


def decode(kind: str, blocks: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    """`blocks` has a block's bytes in each row, and `table` the type's rows in fp32."""
    count, size = blocks.shape
    assert out.size == count * 256 and table.dtype == np.float32 and table.flags.c_contiguous
    _decode(blocks, count, table, out.view(U16), kind=kind, size=size).run()
