"""Fetching the next group's rows while this group is multiplied.

The chosen rows are short runs in no order, which the hardware cannot foresee. They are asked for
at the pace of the arithmetic, so that memory is never idle and no request waits for room.

A core has few requests of its own in flight, and its cache's prefetcher has many more. So several
runs are begun at once: the hardware then carries each on, and our later requests find it there.
"""

from effort.backends.cpu import dots, simd
from effort.backends.cpu.flow import LINE, Pointer, Variable, as_long_as, count, loop, stack, when
from effort.backends.cpu.planes.bits import BUCKET_BYTES
from effort.backends.cpu.planes.choose import Selection
from effort.backends.cpu.planes.layout import TILE_BUCKETS, Layout
from effort.backends.cpu.simd import Vec
from effort.formats import Planes

_RUNS = 8  # at once. With 32, the prefetcher of a Zen 3 loses track of them


class Prefetcher:
    """Prefetches a group's rows, `step` bytes at each `advance`."""

    def __init__(self, tile: Pointer, layout: Layout, choice: Selection, step: int) -> None:
        self._tile, self._layout, self._choice, self._step = tile, layout, choice, step
        longest_run = Planes.all_ranks * TILE_BUCKETS * BUCKET_BYTES + 2 * step
        self._offsets = stack(dots.best().group * longest_run // step + _RUNS, "i4")
        self._next, self._length = Variable(0), Variable(0)
        for line in loop(layout.first_row, LINE):  # a narrow tile's scales
            (tile + line).prefetch()

    def aim_at(self, number: Vec) -> None:
        """List a group's steps."""
        choice, layout = self._choice, self._layout
        self._next.value = self._length.value = count(0)
        with when(number < choice.group_count[0]):
            own_scales, end = layout.scales_stride.equals(layout.record), choice.starts[number + 1]
            start = simd.where(own_scales, count(0), layout.first_row)
            stop = layout.first_row + choice.ranks[number] * layout.row
            for place in loop(end, _RUNS, choice.starts[number]):
                records = (choice.order + place).load(_RUNS) * layout.record
                for offset in loop(stop, self._step, start):
                    (self._offsets + self._length.value).store(records + offset)
                    self._length.value += simd.minimum(end - place, _RUNS)

    def advance(self) -> None:
        with when(self._next.value < self._length.value):
            start = self._tile + self._offsets[self._next.value]
            for line in range(0, self._step, LINE):
                (start + line).prefetch()
            self._next.value += 1

    def catch_up(self) -> None:
        with as_long_as(lambda: self._next.value < self._length.value):
            self.advance()
