"""The matmul of a Fitted matrix, a bucket at a time.

A weight is `scale * (2 * code - mask) / 2^depth`. In a shallow block the codes stay bytes, and
meet coefficients: inputs times scales, rounded to bytes. The masks' share is the same for all of a
bucket's outputs, and is taken off at the end. A deep block is unpacked to int16 weights.
"""

from typing import NamedTuple

from effort.backends.cpu import dots, flow, panels, simd
from effort.backends.cpu.fitted.inputs import DEEPEST_IN_BYTES
from effort.backends.cpu.fitted.layout import BLOCK, PLANE, ROWS, Blocks, as_quads, unpack
from effort.backends.cpu.flow import LINE, Pointer, Rows, Variable, loop, stack, when
from effort.backends.cpu.matmul import Batch
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.panels import Quantized
from effort.backends.cpu.planes import bits
from effort.backends.cpu.planes.bits import BUCKET
from effort.backends.cpu.simd import Vec
from effort.formats.planes import MAX_DEPTH

_VECTORS = 64  # whose sums stay in the first-level cache
_SPAN = 4  # blocks whose coefficients are worked out together, so that their waits overlap
_AHEAD = 2048  # bytes


class _BucketBlock(NamedTuple):
    """One bucket's share of a block."""

    codes: Pointer
    depth: Vec
    steps: Pointer  # int16: the scales over their columns' norms
    unit: Vec  # of the steps
    masks: Pointer
    x: panels.PanelInputs
    coefficients: panels.PanelInputs  # if it is shallow. Their units include the weights'

    def registers(self, depth: int, left: Vec) -> list[Vec]:
        """Of each plane, for the outputs from `left`."""
        start, width = self.codes + left * 4, simd.register_bytes()
        for line in range(0, depth * width, LINE):
            (self.codes + left * (4 * depth) + (_AHEAD + line)).prefetch()
        return [(start + plane * PLANE).load(width) for plane in range(depth)]


def _prepare(
    block: _BucketBlock, scales: Pointer, inverse_norms: Pointer, middles: Pointer
) -> None:
    """Work out its steps and its coefficients, and add the masks' share to `middles`."""
    ratios = [
        bits.scale_of((scales + at).load(8)) * (inverse_norms + at).load(8)
        for at in range(0, BLOCK, 8)
    ]
    one, x, rounded = block.unit.like(1.0), block.x, block.coefficients
    steps = simd.saturate(simd.nearest(simd.concatenate(ratios), one / block.unit), "i2")
    block.steps.store(steps)
    with when(block.depth <= DEEPEST_IN_BYTES):
        unit = block.unit * (flow.count(1 << 16) >> block.depth).to("f4")
        for t in loop(x.vectors):
            coefficients = dots.multiply_high(
                (x.words + t * x.stride).view("i2").load(BLOCK), steps
            )
            (rounded.words + t * ROWS).store(as_quads(coefficients))
            its_unit = rounded.units[t] = unit * x.units[t]
            low, high = simd.parts(dots.pair_products(coefficients, block.masks.load(BLOCK)), ROWS)
            panels.add_to_sums(middles + t * ROWS, low + high, its_unit)


def _word(words: Pointer, number: int) -> Vec:
    return simd.full(panels.lanes(), (words.view("i4") + number).load(), "i4")


def _rows_at_once(depth: int) -> int:
    """As many as the totals can hold."""
    return ROWS // 2 if dots.best().ways == 2 and depth > 4 else ROWS


def _add_alone(block: _BucketBlock, depth: int, sums: Pointer) -> None:
    """One vector's codes go straight from memory to the multiplier. The sums are the same."""
    how, at_once, unit = panels.of_bytes(), _rows_at_once(depth), block.coefficients.units[0]
    words = [_word(block.coefficients.words, row) for row in range(ROWS)]
    for left in loop(BUCKET, panels.lanes()):
        registers = block.registers(depth, left)
        for first in range(0, ROWS, at_once):
            total = how.zeros
            for row in range(first, first + at_once):
                total = how.add(total, unpack(registers, row), words[row])
            panels.add_to_sums(sums + left, how.finish(total), unit)


def _unpack_panel(block: _BucketBlock, depth: int, panel: Pointer) -> None:
    kept, pairs = stack(ROWS, "i4"), BLOCK // 2
    kept.store(as_quads(block.masks.load(BLOCK)))
    middles = stack(BLOCK, "i2")
    middles.store(block.masks.load(BLOCK) << 15 - depth)
    for left in loop(BUCKET, panels.lanes()):
        registers = block.registers(depth, left)
        for row in range(ROWS):
            codes = unpack(registers, row).view("i4") & _word(kept, row)
            if depth <= DEEPEST_IN_BYTES:
                (panel + row * BUCKET + left).store(codes)
                continue
            even, odd = codes.view("u2") << 16 - depth, (codes.view("u2") & 0xFF00) << 8 - depth
            for pair, wide in ((row, even), (row + pairs // 2, odd)):
                centred = wide.view("i2") - _word(middles, pair).view("i2")
                weights = dots.multiply_high(centred, _word(block.steps, pair).view("i2"))
                (panel + pair * BUCKET + left).store(weights)


def _add_block(block: _BucketBlock, alone: Vec, sums: Pointer) -> None:
    panel, shallow = stack(BLOCK // 2 * BUCKET, "i4"), range(1, DEEPEST_IN_BYTES + 1)
    in_bytes = block.depth <= DEEPEST_IN_BYTES
    with when(in_bytes & alone):
        for depth in flow.cases(block.depth, shallow):
            _add_alone(block, depth, sums)
    with when(in_bytes & alone ^ 1):
        for depth in flow.cases(block.depth, range(1, MAX_DEPTH + 1)):
            _unpack_panel(block, depth, panel)
        for at_once in sorted(set(map(_rows_at_once, shallow))):
            depths = [depth for depth in shallow if _rows_at_once(depth) == at_once]
            with when((block.depth >= depths[0]) & (block.depth <= depths[-1])):
                for row in loop(ROWS, at_once):
                    x = block.coefficients._replace(words=block.coefficients.words + row)
                    rows, shape, one = panel + row * BUCKET, (at_once, BUCKET), block.unit.like(1.0)
                    panels.multiply(panels.of_bytes(), rows, shape, one, x, sums)
        with when(in_bytes ^ 1):
            shape = BLOCK // 2, BUCKET
            panels.multiply(panels.of_shorts(), panel, shape, block.unit, block.x, sums)


def _add_bucket(
    matrix: Blocks, bucket: Vec, x: panels.PanelInputs, vectors: Vec, masks: Pointer, alone: Vec,
    sums: Pointer, middles: Pointer,
) -> None:  # fmt: skip
    """`x` is for the first block, and the next block's comes `vectors` later."""
    blocks, offset = matrix.columns // BLOCK, Variable(bucket * matrix.bucket_bytes)
    steps, units = stack(_SPAN * BLOCK, "i2"), stack(_SPAN * _VECTORS, "f4")
    words = stack(_SPAN * _VECTORS * ROWS, "i4")

    def block_at(first: Vec, slot: Vec) -> _BucketBlock:
        number, kept = first + slot, slot * x.vectors
        return _BucketBlock(
            matrix.codes + offset.value,
            matrix.block_depths[number],
            steps + slot * BLOCK,
            matrix.step_units[bucket * blocks + number],
            masks + number * BLOCK,
            x._replace(
                words=x.words + number * vectors * x.stride, units=x.units + number * vectors
            ),
            panels.PanelInputs(words + kept * ROWS, ROWS, units + kept, x.vectors),
        )

    for first in loop(blocks, _SPAN):
        span = simd.minimum(blocks - first, _SPAN)
        for slot in loop(span):
            column = (first + slot) * BLOCK
            scales = matrix.scales + bucket * matrix.columns + column
            (scales + 8 * LINE).prefetch()
            _prepare(block_at(first, slot), scales, matrix.inverse_norms + column, middles)
        for slot in loop(span):
            block = block_at(first, slot)
            _add_block(block, alone, sums)
            offset.value += block.depth * PLANE


@Kernel
def multiply(
    task: Task,
    table: Pointer,
    batch: Batch,
    quantized: Quantized,
    own_masks: Rows,
    buckets: Vec,
    each: Vec,
) -> None:
    """Tasks go by segment and run of `each` buckets. At effort 1, `own_masks` has no stride."""
    runs, masked = (buckets + each - 1) // each, own_masks.stride > 0
    start, length, expert = batch.segment(task.number // runs)
    matrix, left = Blocks.read(table, expert), task.number % runs * each
    sums, middles = stack(_VECTORS * BUCKET, "f4"), stack(_VECTORS * ROWS, "f4")
    at_once = simd.where(masked, flow.count(1), _VECTORS)
    for place in loop(start + length, at_once, start):
        count = simd.minimum(start + length - place, at_once)
        x = quantized.get(place, count, BLOCK)
        masks = flow.either(masked, own_masks.row(place), matrix.masks)
        for bucket in loop(simd.minimum(left + each, buckets), start=left):
            sums.clear(count * BUCKET)
            middles.clear(count * ROWS)
            alone = count.equals(1) & (masked ^ 1)
            _add_bucket(matrix, bucket, x, batch.vectors, masks, alone, sums, middles)
            for t in loop(count):
                middle = simd.lane_sum((middles + t * ROWS).load(ROWS)) * 0.5
                rotated = (sums + t * BUCKET).load(BUCKET) - middle
                y = batch.ys.row(batch.order[place + t])
                bits.store_bucket(y, bucket * BUCKET, rotated, matrix.factors)
