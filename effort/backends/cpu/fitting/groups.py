"""Coding groups of inputs with error feedback, and packing their bits.

Outputs are independent, so they are the lanes: a task takes a few registers of them through all the
columns. Four columns at once gather their feedback, so each error that is loaded serves four sums.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from effort.backends.cpu import halves, simd
from effort.backends.cpu.flow import Pointer, Variable, loop, stack, when
from effort.backends.cpu.native import Kernel, Task, target
from effort.backends.cpu.simd import Vec
from effort.backends.cpu.workspace import Workspace
from effort.formats.grid import MOST_COLUMNS, Grid
from effort.io.arrays import F32, U8

OUTPUTS = 64  # a matrix has a multiple of these
_AT_ONCE = 4
_PACKED_BYTES = 256  # of each output, by one task


def _lanes() -> int:
    """Four sums of so many fill half of the registers."""
    return 64 if target().has("avx512bw") else 16


def _columns() -> Pointer:
    """With some to spare, since a load waits for any store that is a multiple of 4 kB away."""
    return stack((MOST_COLUMNS + 7) * _lanes(), "f4")


def _inverse(values: Vec) -> Vec:
    return simd.where(abs(values) > 1e-30, values.like(1.0) / values, 0.0)


class Coder:
    """The steps of one task. `grid` holds a grid's numbers, so that one kernel serves all."""

    def __init__(
        self, grid: Pointer, feedback: Pointer, costs: Pointer, table: tuple[int, ...]
    ) -> None:
        self.group, self.block, self.has_bias, self.has_multiples = (grid[n] for n in range(4))
        self._bf16, self._stride, self._reach = (grid[n] for n in range(4, 7))
        self._lowest, self.highest, self._least, self.most = (
            grid[n].to("f4") for n in range(7, 11)
        )
        self._feedback, self._costs, self._table, self.lanes = feedback, costs, table, _lanes()
        self.aims, self._misses = (_columns() for _ in range(2))
        self.zeros = simd.full(self.lanes, 0.0, "f4")

    def sweep(
        self,
        first: Vec,
        stop: Vec,
        known: Vec | None,
        errors: Pointer,
        start: Callable[[Vec], Vec],
        error: Callable[[Vec, Vec], Vec],
    ) -> None:
        """From the last column: `error` gets `start` plus the feedback of `errors` to `known`."""
        for done in loop(stop - first, _AT_ONCE):
            j = stop - _AT_ONCE - done
            sums = [Variable(start(j + r)) for r in range(_AT_ONCE)]
            rows = [self._feedback + (j + r) * self._stride for r in range(_AT_ONCE)]
            if known is not None:
                last = simd.minimum(known, j + self._reach) - 1
                for back in loop(last + 1 - j - _AT_ONCE):
                    i = last - back  # the newest errors come last, and may still be on their way
                    later = (errors + i * self.lanes).load(self.lanes)
                    for total, row in zip(sums, rows, strict=True):
                        total.value = simd.multiply_add(later, row[i], total.value)
            for r in reversed(range(_AT_ONCE)):
                found = error(j + r, sums[r].value)
                if known is not None:
                    (errors + (j + r) * self.lanes).store(found)
                    for total, row in zip(sums[:r], rows, strict=False):
                        total.value = simd.multiply_add(found, row[j + r], total.value)

    def aim(self, j: Vec) -> Vec:
        return (self.aims + j * self.lanes).load(self.lanes)

    def run(
        self,
        first: Vec,
        scale: Vec,
        bias: Vec,
        with_feedback: bool = True,
        keep: Callable[[Vec, Vec, Vec], None] | None = None,
    ) -> Vec:
        """The loss of the group from `first`. `keep` hears of each column's codes and values."""
        inverse, down, loss = _inverse(scale), scale * -1.0, Variable(self.zeros)

        def start(j: Vec) -> Vec:
            return self.aim(j) - bias

        def error(j: Vec, aimed: Vec) -> Vec:
            code, level = self._nearest(aimed, inverse)
            miss = simd.multiply_add(level, down, aimed)
            loss.value = simd.multiply_add(miss * self._costs[j], miss, loss.value)
            if keep:
                keep(j, code, simd.multiply_add(level, scale, bias))
            return simd.multiply_add(level, down, start(j))

        stop = first + self.group
        self.sweep(first, stop, stop if with_feedback else None, self._misses, start, error)
        return loss.value

    def _nearest(self, values: Vec, inverse: Vec) -> tuple[Vec, Vec]:
        """Each column waits for this, and integers are clamped in a quarter of the time."""
        if not self._table:
            low, high = ((end + simd.ROUNDER).view("i4") for end in (self._lowest, self.highest))
            bits = simd.multiply_add(values, inverse, simd.ROUNDER).view("i4")
            level = simd.minimum(simd.maximum(bits, low), high).view("f4") - simd.ROUNDER
            return level, level
        place = values * inverse
        code, level = self.zeros, self.zeros.like(float(self._table[0]))
        for n, (below, above) in enumerate(pairwise(self._table)):
            is_under = place <= (below + above) / 2
            code, level = simd.where(is_under, code, n + 1.0), simd.where(is_under, level, above)
        return code, level

    def range(self, first: Vec) -> tuple[Vec, Vec]:
        """The start and the length of the range that a group's trials are shares of."""
        low, high = Variable(self.aim(first)), Variable(self.aim(first))
        for j in loop(first + self.group, start=first + 1):
            low.value = simd.minimum(low.value, self.aim(j))
            high.value = simd.maximum(high.value, self.aim(j))
        peak = simd.where(high.value > low.value * -1.0, high.value, low.value)
        start = simd.where(self.has_multiples > 0, simd.minimum(low.value, 0.0), low.value)
        has_bias = self.has_bias > 0
        return simd.where(has_bias, start, 0.0), simd.where(has_bias, high.value - start, peak)

    def stored(self, values: Vec, unit: Vec, inverse: Vec, signed: bool) -> tuple[Vec, Vec]:
        """A scale or a bias as the file holds it: its value and its word."""
        count = simd.floor(simd.multiply_add(values, inverse, 0.5))
        count = simd.minimum(simd.maximum(count, self._least if signed else 0.0), self.most)
        bits, half = values.view("u4"), halves.narrow(values)
        brain = bits + 0x7FFF + (bits >> 16 & 1) >> 16
        value = simd.where(self._bf16 > 0, (brain << 16).view("f4"), halves.widen(half))
        word = simd.where(self._bf16 > 0, brain.to("u2"), half)
        is_count = self.has_multiples > 0
        return (
            simd.where(is_count, count * unit, value),
            simd.where(is_count, count.to("i4").to("u2"), word),
        )


def _best(trials: Pointer, count: Vec, step: int, like: Vec, loss: Callable[..., Vec]) -> list[Vec]:
    """For each lane, the first trial of least loss."""
    least, best = Variable(like.like(np.inf)), [Variable(like.like(trials[n])) for n in (0, 1)]
    for n in loop(count, step):
        shares = [like.like(trials[n * 2 + end]) for end in (0, 1)]
        found = loss(*shares)
        is_better = found < least.value
        for variable, value in zip((least, *best), (found, *shares), strict=True):
            variable.value = simd.where(is_better, value, variable.value)
    return [share.value for share in best]


@Kernel
def _code(
    task: Task,
    grid: Pointer,
    trials: Pointer,
    count: Vec,
    weights: Pointer,
    carried: Pointer,
    feedback: Pointer,
    costs: Pointer,
    columns: Vec,
    outputs: Vec,
    fields: Pointer,
    losses: Pointer,
    *,
    table: tuple[int, ...],
) -> None:
    coder = Coder(grid, feedback, costs, table)
    lanes, group, block = coder.lanes, coder.group, coder.block
    weights, carried, fields, losses = (
        array + task.number * lanes for array in (weights, carried, fields, losses)
    )
    errors, own, given = (_columns() for _ in range(3))
    for j in loop(columns):  # a matrix's rows are far apart, and would evict each other
        (own + j * lanes).store((weights + j * outputs).load(lanes))
        (given + j * lanes).store((carried + j * outputs).load(lanes))

    def find_aims(first: Vec, stop: Vec) -> None:
        def error(j: Vec, total: Vec) -> Vec:
            (coder.aims + j * lanes).store((own + j * lanes).load(lanes) + total)
            return total * -1.0

        coder.sweep(first, stop, columns, errors, lambda j: (given + j * lanes).load(lanes), error)

    def block_scales(first: Vec) -> list[Vec]:
        find_aims(first, first + block)
        needed = Variable(coder.zeros), Variable(coder.zeros)
        for start in loop(first + block, group, first):
            low, length = coder.range(start)

            def tried(a: Vec, b: Vec, low: Vec = low, length: Vec = length) -> tuple[Vec, Vec]:
                bias = simd.minimum(low + a * length, 0.0)
                return (low + b * length - bias) / coder.highest, bias

            def loss(a: Vec, b: Vec, start: Vec = start) -> Vec:
                return coder.run(start, *tried(a, b), with_feedback=False)

            scale, bias = tried(*_best(trials, count, 2, low, loss))
            for most, value in zip(needed, (abs(scale), bias * -1.0), strict=True):
                most.value = simd.maximum(value, most.value)
        return [halves.narrow(most.value / coder.most) for most in needed]

    def code_group(start: Vec, codes: Pointer, words: Pointer, scale: Vec, minimum: Vec) -> None:
        find_aims(start, start + group)
        low, length = coder.range(start)
        inverses = _inverse(scale), _inverse(minimum)

        def tried(a: Vec, b: Vec) -> tuple[Vec, Vec, Vec, Vec]:
            bias, bias_word = coder.stored(low + a * length, minimum, inverses[1], signed=False)
            wanted = (low + b * length - bias) / coder.highest
            step, step_word = coder.stored(wanted, scale, inverses[0], signed=True)
            return step, bias, step_word, bias_word

        def keep(j: Vec, code: Vec, value: Vec) -> None:
            (codes + (j - start) * outputs).store(code.to("i4").to("u1"))
            (errors + j * lanes).store((own + j * lanes).load(lanes) - value)

        best = _best(trials, count, 1, low, lambda a, b: coder.run(start, *tried(a, b)[:2]))
        step, bias, *stored = tried(*best)
        losses.add(coder.run(start, step, bias, keep=keep))
        store_words(words, stored)

    def store_words(place: Pointer, words: list[Vec]) -> None:
        for n, part in enumerate(word >> shift for word in words for shift in (0, 8)):
            (place + outputs * n).store(part.to("u1"))

    rows = block + block // group * 4 + 4
    for done in loop(columns, block):
        first = columns - block - done
        its = fields + first // block * rows * outputs
        units = [Variable(simd.full(lanes, 0, "u2")) for _ in range(2)]
        with when(coder.has_multiples > 0):
            for unit, word in zip(units, block_scales(first), strict=True):
                unit.value = word
        store_words(its + (rows - 4) * outputs, [unit.value for unit in units])
        scale, minimum = (halves.widen(unit.value) for unit in units)
        for passed in loop(block, group):
            at = block - group - passed
            words = its + (block + at // group * 4) * outputs
            code_group(first + at, its + at * outputs, words, scale, minimum * -1.0)
    for j in loop(columns):
        (weights + j * outputs).store((errors + j * lanes).load(lanes))


def code_groups(
    work: Workspace,
    grid: Grid,
    weights: np.ndarray,
    carried: np.ndarray,
    feedback: np.ndarray | None,
    costs: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As `reference.groups.code_groups`, but the errors take the place of `weights`."""
    columns, outputs = weights.shape
    assert columns <= MOST_COLUMNS and not columns % grid.block and not outputs % OUTPUTS
    stride, reach = (0, 0) if feedback is None else (feedback.strides[0] // 4, MOST_COLUMNS)
    numbers = grid.group, grid.block, grid.has_bias, bool(grid.multiples), grid.bf16, stride, reach
    settings = np.array([*numbers, grid.lowest, grid.highest, *(grid.multiples or (0, 0))], "i8")
    fields = np.empty((columns // grid.block, grid.fields, outputs), U8)
    losses = np.zeros(outputs, F32)
    given = weights, carried, np.zeros(columns, F32) if feedback is None else feedback, costs
    trials = grid.trials, len(grid.trials)
    job = _code(settings, *trials, *given, columns, outputs, fields, losses, table=grid.table)
    work.run([(job, outputs // _lanes())])
    return weights, fields, losses


@Kernel
def _gather(
    task: Task, fields: Pointer, outputs: Vec, sources: Pointer, size: Vec, packed: Pointer
) -> None:
    """Tasks go by run of bytes, and then by run of outputs."""
    first = task.number % (outputs // OUTPUTS) * OUTPUTS
    start = task.number // (outputs // OUTPUTS) * _PACKED_BYTES
    count, tile = simd.minimum(size - start, _PACKED_BYTES), stack(_PACKED_BYTES * OUTPUTS, "u1")
    for k in loop(count):
        byte = simd.full(OUTPUTS, 0, "u1")
        for bit in range(8):
            source = sources[(start + k) * 8 + bit]
            flip = source >> 63
            place = source ^ flip
            row = (fields + (place >> 3) * outputs + first).load(OUTPUTS) ^ flip
            is_set = row & place.like(1) << (place & 7)
            byte = simd.where(is_set.equals(0), byte, byte | 1 << bit)
        (tile + k * OUTPUTS).store(byte)
    for output in loop(OUTPUTS):
        for k in loop(count):
            (packed + (first + output) * size + start + k).store(
                (tile + k * OUTPUTS + output).load()
            )


def gather_bits(work: Workspace, fields: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """As `reference.groups.gather_bits`."""
    outputs, size = fields.shape[1], len(sources)
    packed = np.empty((outputs, size), U8)
    job = _gather(fields, outputs, np.ascontiguousarray(sources, "i4"), size, packed)
    work.run([(job, outputs // OUTPUTS * -(-size // _PACKED_BYTES))])
    return packed
