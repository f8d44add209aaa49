"""Which rows of Planes a vector reads.

Sorting the columns by their scores does two jobs. Each rank's rows become a prefix of the order.
And neighbours in it are of like size, so a group of them can share the scale of its int8s.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from effort.backends.cpu import dots, flow, scores, simd
from effort.backends.cpu.flow import Pointer, Variable, as_long_as, loop, stack
from effort.backends.cpu.matmul import Batch
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.planes.layout import Weights
from effort.backends.cpu.simd import Vec
from effort.formats import Planes
from effort.formats.planes import RANK_OFFSETS
from effort.formats.selection import BINS

LANES = 16
_SPREAD = 24  # bins that a group of large columns may span: three quarters of an octave
_SHORT_GROUPS = BINS // _SPREAD + 8  # the most that end before they are full


class Selection(NamedTuple):
    """One vector's chosen columns, in groups, in its share of the scratch memory."""

    group_count: Pointer
    starts: Pointer  # of each group in `order`, and the end of the last
    ranks: Pointer  # that each group reads
    order: Pointer
    bins: Pointer

    @staticmethod
    def length(inputs: Any) -> Any:
        return (inputs // LANES + _SHORT_GROUPS) * 2 + (inputs + LANES) * 2 + 1

    @classmethod
    def at(cls, memory: Pointer, inputs: Vec, vector: Vec) -> Selection:
        start, groups = memory + vector * cls.length(inputs), inputs // LANES + _SHORT_GROUPS
        order = start + 1 + groups * 2
        return cls(start, start + 1, start + 1 + groups, order, order + inputs + LANES)


def _bin_columns(x: Pointer, norms: Pointer, inputs: Vec, bins: Pointer) -> tuple[Vec, Vec]:
    """Returns the lowest bin above zero that any column has, and the highest."""
    low, high = Variable(simd.full(LANES, BINS - 1, "u4")), Variable(simd.full(LANES, 1, "i4"))
    for i in loop(inputs, LANES):
        found = scores.bin_of((x + i).load(LANES) * (norms + i).load(LANES))
        found = simd.where(simd.constant(range(LANES), "i4") < inputs - i, found, 0)
        (bins + i).store(found)
        low.value = simd.minimum(low.value, found - 1)  # unsigned, so that zero is left out
        high.value = simd.maximum(high.value, found)
    highest = simd.largest_lane(high.value).to("i8")
    return simd.minimum(simd.fold(low.value, simd.minimum).to("i8") + 1, highest), highest


@Kernel
def choose(task: Task, weights: Weights, batch: Batch, choices: Pointer) -> None:
    """Fill one vector's `Selection`."""
    layout, norms = weights.layout, weights.norms(batch.experts[task.number])
    inputs, choice = layout.inputs, Selection.at(choices, layout.inputs, task.number)
    low, high = _bin_columns(batch.x(task.number), norms, inputs, choice.bins)

    # A counting sort, the highest bin first. Afterwards `ends` has where each bin ends.
    ends, slots = stack(BINS + 1, "i4"), high - low + 2
    ends.clear(slots)
    for i in loop(inputs):
        ends[simd.minimum(high - choice.bins[i], slots - 1)] += 1
    before = Variable(0)
    for slot in loop(slots):
        ends[slot], before.value = before.value, before.value + ends[slot]
    for i in loop(inputs):
        slot = simd.minimum(high - choice.bins[i], slots - 1)
        place = ends[slot]
        choice.order[place], ends[slot] = i, place + 1

    def reaching(least: Vec) -> Vec:
        """The columns whose bin is at least this, and above zero."""
        slot = high - simd.maximum(least, low)
        return simd.where(slot >= 0, ends[simd.maximum(slot, 0)], 0)

    def by_rank(cutoff: Vec) -> list[Vec]:
        found = [reaching(cutoff - offset) for offset in RANK_OFFSETS]
        return [simd.where(layout.ranks > rank, found[rank], 0) for rank in range(len(found))]

    wanted, cutoff = scores.rows_wanted(batch.effort[0], inputs * Planes.all_ranks), Variable(1)
    for halving in loop(BINS.bit_length()):
        higher = cutoff.value + (flow.count(BINS) >> halving)
        enough = sum(by_rank(higher), flow.count(0)) >= wanted
        cutoff.value = simd.where(enough, higher, cutoff.value)
    everything = wanted >= inputs * layout.ranks
    counts = [
        simd.where(everything & (layout.ranks > rank), inputs, found)
        for rank, found in enumerate(by_rank(cutoff.value))
    ]
    batch.rows_read[task.number] = sum(counts, flow.count(0))

    start, groups = Variable(0), Variable(0)
    with as_long_as(lambda: start.value < counts[0]):
        first, ranks, end = start.value, flow.count(0), start.value + dots.best().group
        for count in counts:
            ranks += first < count
            end = simd.where(first < count, simd.minimum(end, count), end)
        # A column much smaller than its group's first would get only a few levels. That matters
        # where the columns are large.
        top = choice.bins[choice.order[first]]
        matters = (first * 2 < inputs) & (top > 0)
        start.value = simd.where(matters, simd.minimum(end, reaching(top - _SPREAD)), end)
        choice.starts[groups.value], choice.ranks[groups.value] = first, ranks
        groups.value += 1
    choice.starts[groups.value], choice.group_count[0] = start.value, groups.value
