"""A panel of unpacked weights, in the first-level cache, times any number of vectors.

A panel is rows of 32-bit words: a word for each output, holding its weights for two inputs as
int16, or for four as bytes. A vector has a word for each row. The sums over a panel are integers,
so they are exact: a vector's result is the same in any batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from effort.backends.cpu import dots, simd
from effort.backends.cpu.emit import has_feature
from effort.backends.cpu.flow import Pointer, Variable, loop
from effort.backends.cpu.simd import Vec

# Weights stay below 2^12, and the magnitudes of a panel's inputs sum to less than 2^19.
WEIGHT_RANGE, INPUT_RANGE, _INPUT_SUM = 4095.0, 32766.0, 2.0**19 - 128
_VECTORS = 4  # whose sums are in registers at once
_UNROLLED = 8  # rows


class WordProduct(NamedTuple):
    """How a register of words is multiplied by one word, and summed."""

    zeros: Vec
    add: Callable[[Vec, Vec, Vec], Vec]  # total, weights, inputs
    finish: Callable[[Vec], Vec]  # to an int32 for each word


def lanes() -> int:
    return simd.register_bytes() // 4


def of_shorts() -> WordProduct:
    def add(total: Vec, weights: Vec, x: Vec) -> Vec:
        weights, x = weights.view("i2"), x.view("i2")
        if dots.has_vnni():
            return simd.intrinsic("llvm.x86.avx512.vpdpwssd.512", total, weights, x)
        if has_feature("neon"):
            return total + weights.to("i4") * x.to("i4")
        return total + dots.pair_products(weights, x)

    if has_feature("neon"):  # which multiplies and adds in one step, but not across lanes
        return WordProduct(simd.full(2 * lanes(), 0, "i4"), add, dots.add_neighbours)
    return WordProduct(simd.full(lanes(), 0, "i4"), add, lambda total: total)


def of_bytes() -> WordProduct:
    """Where `dots.best` adds two ways, the totals are int16, and the caller keeps them in range."""
    how = dots.best()
    return WordProduct(
        simd.full(simd.register_bytes() // how.ways, 0, how.total_type),
        lambda total, weights, x: how.add(total, weights.view("u1"), x.view("i1")),
        lambda total: total if how.ways == 4 else dots.pair_products(total, total.like(1)),
    )


def quantize(values: Vec, limit: Any = INPUT_RANGE) -> tuple[Vec, Vec]:
    """A panel's inputs as int16 within `limit`, and their unit, through which a NaN passes on."""
    sizes = abs(values)
    unit = simd.maximum(simd.largest_lane(sizes) / limit, simd.lane_sum(sizes) / _INPUT_SUM) + 1e-35
    return simd.saturate(simd.nearest(values, unit.like(1.0) / unit), "i2"), unit


class PanelInputs(NamedTuple):
    """The vectors that meet a panel."""

    words: Pointer  # `[vectors, stride]`
    stride: int
    units: Pointer  # one for each vector
    vectors: Vec


class Quantized(NamedTuple):
    """A batch's inputs after `quantize`, as `[panel, vector, input]`, and their units."""

    values: Any
    units: Any

    def put(self, at: Vec, values: Vec, limit: Any = INPUT_RANGE) -> None:
        integers, self.units[at] = quantize(values, limit)
        (self.values + at * values.lanes).store(integers)

    def get(self, at: Vec, vectors: Vec, inputs: int) -> PanelInputs:
        """Some vectors for one panel of so many `inputs`."""
        words = (self.values + at * inputs).view("i4")
        return PanelInputs(words, inputs // 2, self.units + at, vectors)


def add_to_sums(sums: Pointer, total: Vec, unit: Vec) -> None:
    sums.store(simd.multiply_add(total.to("f4"), unit, sums.load(total.lanes)))


def multiply(
    how: WordProduct,
    panel: Pointer,
    shape: tuple[int, int],
    unit: Vec,
    x: PanelInputs,
    sums: Pointer,
) -> None:
    """Add the products with a panel of `shape`, rows by outputs, to `sums[vectors, outputs]`.

    `unit` is that of the weights: a scalar, or one for each of a register's lanes.
    """
    whole = x.vectors & -_VECTORS
    for size, start, stop in ((_VECTORS, 0, whole), (1, whole, x.vectors)):
        for first in loop(stop, size, start):
            some = x._replace(words=x.words + first * x.stride, units=x.units + first)
            _multiply_some(how, panel, shape, unit, some, size, sums + first * shape[1])


def _multiply_some(
    how: WordProduct, panel: Pointer, shape: tuple[int, int], unit: Vec, x: PanelInputs,
    vectors: int, sums: Pointer,
) -> None:  # fmt: skip
    (rows, width), n = shape, lanes()
    room = simd.register_count() // 2 * simd.register_bytes()
    across = min(width // n, room // (vectors * how.zeros.lanes * how.zeros.dtype.itemsize))
    unrolled = min(rows, _UNROLLED)
    for left in loop(width, n * across):
        totals = [[Variable(how.zeros) for _ in range(across)] for _ in range(vectors)]
        for first in loop(rows, unrolled):
            for row in (first + i for i in range(unrolled)):
                start = panel.view("i4") + row * width + left
                weights = [(start + k * n).load(n) for k in range(across)]
                for t, its in enumerate(totals):
                    word = simd.full(n, (x.words.view("i4") + row + t * x.stride).load(), "i4")
                    for total, each in zip(its, weights, strict=True):
                        total.value = simd.in_order(how.add(total.value, each, word))
        for t, its in enumerate(totals):
            for k, total in enumerate(its):
                place = sums + t * width + left + k * n
                add_to_sums(place, how.finish(total.value), unit * x.units[t])
