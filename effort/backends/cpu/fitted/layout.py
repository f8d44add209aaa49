"""How a Fitted matrix lies in memory for the CPU's kernels: a bucket is one run, read straight.

The stored columns are taken 32 at a time. Such a block has the depth of its first column, and the
few shallower ones in it end in zeros. For one bucket, a block is 8 rows of 256 codes, laid out as a
panel of bytes is. The rows are then packed: byte `n` of all the block's planes, taken together,
holds code `n` of each row. So a shift and a mask unpack a register, whatever the depth.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from effort.backends.cpu import panels, simd
from effort.backends.cpu.fitted.stored import StoredColumns
from effort.backends.cpu.flow import Pointer, Variable, loop, when
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.planes.bits import BUCKET
from effort.backends.cpu.planes.decode import output_factors
from effort.backends.cpu.simd import Vec
from effort.backends.cpu.workspace import Workspace, aligned
from effort.formats import Matrix, planes

BLOCK, ROWS, PLANE = 32, 8, 4 * BUCKET
_TASK_BUCKETS = 16


class Blocks(NamedTuple):
    """One packed matrix: arrays and sizes, or in a kernel pointers and scalars."""

    codes: Any  # `[bucket, bucket_bytes]`
    scales: Any  # `[bucket, column]`
    step_units: Any  # `[bucket, block]`: what brings its scales over their norms into int16
    block_depths: Any
    depths: Any  # this and the next four are for each column, with zeros for the padding
    inputs: Any
    norms: Any
    inverse_norms: Any
    masks: Any  # the bits that a column has, of its block's
    factors: Any  # for each output
    columns: Any
    bucket_bytes: Any
    all_rows: Any
    loaded_rows: Any

    @classmethod
    def of(cls, work: Workspace, matrix: Matrix) -> Blocks:
        (order, depths), scales = matrix.columns, matrix.tensors["scales"]
        buckets, padding = scales.shape[1], (0, -len(order) % BLOCK)
        depths = np.pad(depths, padding)
        block_depths, norms = depths[::BLOCK].copy(), np.pad(planes.norms_of(scales), padding)
        levels = 1 << block_depths.repeat(BLOCK).astype(np.int16)
        size = int(block_depths.sum()) * PLANE
        codes = aligned((buckets, size), np.uint8)
        inverse_norms = np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0)
        scales = np.ascontiguousarray(np.pad(scales, (padding, (0, 0))).T)
        ratios = (planes.SCALES[scales] * inverse_norms).reshape(buckets, len(block_depths), BLOCK)
        job = _arrange(StoredColumns.of(matrix), block_depths, len(block_depths), codes, size)
        work.run([(job, -(-buckets // _TASK_BUCKETS))])
        return cls(
            codes,
            scales,
            ratios.max(axis=2) / np.float32(panels.WEIGHT_RANGE) + np.float32(1e-30),
            block_depths,
            depths,
            np.pad(order, padding).astype(np.int32),
            norms,
            inverse_norms,
            (levels - (levels >> depths)).astype(np.int16),
            output_factors(matrix, buckets * BUCKET),
            len(depths),
            size,
            matrix.all_rows,
            matrix.loaded_rows,
        )

    def words(self) -> list[int]:
        """Its row of a table of experts."""
        return [each.ctypes.data if isinstance(each, np.ndarray) else each for each in self]

    @classmethod
    def read(cls, table: Pointer, expert: Vec) -> Blocks:
        words = [table[expert * len(cls._fields) + n] for n in range(len(cls._fields))]
        kinds = ("u1", "u1", "f4", "u1", "u1", "i4", "f4", "f4", "i2", "f4")
        return cls(*map(Pointer.at, words, kinds), *words[len(kinds) :])


def as_quads(values: Vec) -> Vec:
    """An int16 for each of a block's columns, as the bytes of a word for each row."""
    return (values.part(0, BLOCK // 2) & 0xFF | values.part(BLOCK // 2, BLOCK // 2) << 8).view("i4")


def unpack(registers: list[Vec], row: int) -> Vec:
    """A row's codes, from one register of each of a block's planes."""
    depth, (plane, shift) = len(registers), divmod(row * len(registers), 8)
    low = (registers[plane].view("u2") >> shift).view("u1") & (1 << min(depth, 8 - shift)) - 1
    if shift + depth <= 8:
        return low
    rest = (1 << depth) - (1 << 8 - shift)
    return low | (registers[plane + 1].view("u2") << 8 - shift).view("u1") & rest


@Kernel
def _arrange(
    task: Task, source: StoredColumns, depths: Pointer, blocks: Vec, codes: Pointer, stride: Vec
) -> None:
    """Pack blocks of these `depths` into `codes`, which starts as zeros."""
    buckets, first = source.buckets, task.number * _TASK_BUCKETS
    offset, spread = Variable(0), [n // 2 + n % 2 * BUCKET for n in range(2 * BUCKET)]
    for block in loop(blocks):
        depth = depths[block]
        for row in loop(ROWS):
            plane, shift = row * depth // 8, row * depth % 8
            columns = [block * BLOCK + row * 2 + n for n in (0, 16, 1, 17)]  # as in `as_quads`
            for bucket in loop(simd.minimum(first + _TASK_BUCKETS, buckets), start=first):
                a, b, c, d = (source.codes(column, bucket) for column in columns)
                pairs = a.shuffle(b, spread).view("u2"), c.shuffle(d, spread).view("u2")
                quads = pairs[0].shuffle(pairs[1], spread).view("u4") >> depth.like(8) - depth
                kept = (depth.like(1) << depth) - 1
                low = (quads & (kept & depth.like(0xFF) >> shift) * 0x01010101) << shift
                place = (codes + bucket * stride + offset.value + plane * PLANE).view("u4")
                place.store(place.load(BUCKET) | low)
                with when(shift + depth > 8):
                    rest = depth.like(8) - shift
                    (place + BUCKET).store(quads >> rest & (kept >> rest) * 0x01010101)
        offset.value += depth * PLANE
