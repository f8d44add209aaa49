"""The product of many vectors with every loaded row: a real matrix product, bound by arithmetic.

A panel of weights, 128 inputs by one bucket, is decoded into the first-level cache and used by
every vector. On x86 both sides are int16, which multiplies twice as fast as fp32.
"""

from effort.backends.cpu import simd
from effort.backends.cpu.emit import has_feature
from effort.backends.cpu.flow import Pointer, Variable, loop, stack
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.planes import bits
from effort.backends.cpu.planes.bits import BUCKET, BUCKET_BYTES
from effort.backends.cpu.planes.layout import Layout
from effort.backends.cpu.simd import Vec

DEPTH = 128  # the inputs of a panel
VECTORS = 6  # whose sums are in registers at once
TASK_BUCKETS = 4  # a cache line of each row
_LANES = 16
# Weights stay below 2^12, and the magnitudes of a panel's inputs sum to less than 2^19.
_WEIGHT_RANGE, _INPUT_RANGE = 4095.0, 2.0**19 - DEPTH


def _in_pairs() -> bool:
    return has_feature("avx2")


def _words() -> int:
    """The 32-bit words that a panel's inputs take."""
    return DEPTH // 2 if _in_pairs() else DEPTH


@Kernel
def pack(
    task: Task,
    inputs: Vec,
    norms: Pointer,
    xs: Pointer,
    x_stride: Vec,
    vectors: Vec,
    padded: Vec,
    packed: Pointer,
    units: Pointer,
) -> None:
    """Inputs as `[panel, vector, DEPTH]`, times their columns' norms, which evens the weights."""
    for vector in loop((task.number + 1) * VECTORS, start=task.number * VECTORS):
        x = xs + simd.minimum(vector, vectors - 1) * x_stride
        for first in loop(inputs, DEPTH):
            parts = []
            for i in (first + n for n in range(0, DEPTH, _LANES)):
                part = (x + simd.minimum(i, inputs)).load(_LANES) * (norms + i).load(_LANES)
                parts.append(simd.where(simd.constant(range(_LANES), "i4") < inputs - i, part, 0.0))
            values, at = simd.concatenate(parts), first // DEPTH * padded + vector
            units[at] = 1.0
            if _in_pairs():
                peak, total = simd.largest_lane(abs(values)), simd.lane_sum(abs(values))
                unit = units[at] = simd.maximum(peak / 32766.0, total / _INPUT_RANGE) + 1e-35
                values = simd.nearest(values, unit.like(1.0) / unit).to("i2")
            (packed + at * _words()).store(values)


def _multiply_high(a: Vec, b: Vec) -> Vec:
    """`a * b / 2^15`, rounded."""
    if has_feature("avx512bw"):
        return simd.intrinsic("llvm.x86.avx512.pmul.hr.sw.512", a, b)
    halves = [(a.part(at, 16), b.part(at, 16)) for at in (0, 16)]
    return simd.concatenate([simd.intrinsic("llvm.x86.avx2.pmul.hr.sw", *h) for h in halves])


def _decode(
    tile: Pointer, layout: Layout, inverse_norms: Pointer, first: Vec, bucket: Vec, panel: Pointer
) -> Vec:
    """Fill the panel, a word for each output and input or pair of inputs. Returns their unit."""

    def record(i: Vec) -> Pointer:
        return tile + simd.minimum(first + i, layout.inputs - 1) * layout.record

    rows = [layout.first_row + simd.minimum(layout.ranks - 1, r) * layout.row for r in range(4)]
    scale_bytes, steps = stack(DEPTH, "u1"), stack(DEPTH, "f4")
    for i in loop(DEPTH):
        scale_bytes[i] = record(i)[bucket]
    scales = bits.scale_of(scale_bytes.load(DEPTH)) * (inverse_norms + first).load(DEPTH)
    unit = scales.lane(0).like(1.0)
    if _in_pairs():
        unit = simd.largest_lane(scales) / _WEIGHT_RANGE + 1e-30
        steps.store(simd.nearest(scales, unit.like(1.0) / unit).to("i2"))
    else:
        steps.store(scales * (1 / 32768))

    middle = bits.middle(layout.ranks)
    for word in loop(_words()):
        columns = [word * 2, word * 2 + 1] if _in_pairs() else [word]
        stored = []
        for row in rows:
            each = [(record(i) + row + bucket * BUCKET_BYTES).load(BUCKET_BYTES) for i in columns]
            stored.append(simd.concatenate(simd.interleave(*each)) if _in_pairs() else each[0])
        for k, codes in enumerate(bits.codes_of(stored, layout.ranks)):
            centred = codes.to("i2") << 8 | middle
            if _in_pairs():
                step = simd.full(_LANES, steps.view("i4")[word], "i4").view("i2")
                weights = _multiply_high(centred, step)
            else:
                weights = centred.to("f4") * steps[word]
            (panel + word * BUCKET + k * _LANES).store(weights)
    return unit


def _add_products(total: Vec, weights: Vec, x: Vec) -> Vec:
    if not _in_pairs():
        return simd.multiply_add(weights, x, total)
    pairs = weights.view("i2"), x.view("i2")
    if has_feature("avx512bw") and has_feature("avx512vnni"):
        return simd.intrinsic("llvm.x86.avx512.vpdpwssd.512", total, *pairs)
    name = "avx512.pmaddw.d.512" if total.lanes == 16 else "avx2.pmadd.wd"
    return total + simd.intrinsic(f"llvm.x86.{name}", *pairs, like=total)


def _multiply_panel(
    panel: Pointer, x: Pointer, units: Pointer, unit: Vec, y: Pointer, y_stride: Vec
) -> None:
    """Add a panel's products with `VECTORS` vectors to one bucket of `y`."""
    lanes, across = simd.register_bytes() // 4, simd.register_count() // 8
    kind = "i4" if _in_pairs() else "f4"
    for left in loop(BUCKET, lanes * across):
        totals = [
            [Variable(simd.full(lanes, 0, kind)) for _ in range(across)] for _ in range(VECTORS)
        ]
        for two in loop(_words(), 2):
            for word in (two, two + 1):
                start = panel.view(kind) + word * BUCKET + left
                weights = [(start + n * lanes).load(lanes) for n in range(across)]
                for t, row in enumerate(totals):
                    value = simd.full(lanes, (x.view(kind) + word + t * _words()).load(), kind)
                    for total, each in zip(row, weights, strict=True):
                        total.value = _add_products(total.value, each, value)
        for t, row in enumerate(totals):
            for n, total in enumerate(row):
                place = y + y_stride * t + left + n * lanes
                place.store(
                    simd.multiply_add(total.value.to("f4"), units[t] * unit, place.load(lanes))
                )


@Kernel
def multiply(
    task: Task,
    shape: Pointer,
    records: Pointer,
    inverse_norms: Pointer,
    packed: Pointer,
    units: Pointer,
    padded: Vec,
    factors: Pointer,
    bias: Pointer,
    ys: Pointer,
    y_stride: Vec,
) -> None:
    """A few buckets of the outputs, for `padded` vectors."""
    layout, panel = Layout.read(shape), stack(DEPTH * BUCKET, "f4")
    runs = (layout.buckets + (TASK_BUCKETS - 1)) // TASK_BUCKETS
    tile, left = layout.tile(records, task.number // runs), task.number % runs * TASK_BUCKETS
    count = simd.minimum(layout.buckets - left, TASK_BUCKETS)
    output = (task.number // runs * layout.buckets + left) * BUCKET
    for vector in loop(padded):
        (ys + vector * y_stride + output).clear(count * BUCKET)
    for first in loop(layout.inputs, DEPTH):
        for bucket in loop(count):
            # While this bucket is at work, one rank of the next panels comes from memory.
            ahead = tile + (first + DEPTH) * layout.record + left * BUCKET_BYTES
            row = layout.first_row + simd.minimum(bucket, layout.ranks - 1) * layout.row
            for i in loop(DEPTH):
                (ahead + i * layout.record + row).prefetch()
            unit = _decode(tile, layout, inverse_norms, first, left + bucket, panel)
            for vector in loop(padded, VECTORS):
                at, y = first // DEPTH * padded + vector, ys + vector * y_stride + output
                _multiply_panel(
                    panel, packed + at * _words(), units + at, unit, y + bucket * BUCKET, y_stride
                )
    for vector in loop(padded):
        for at in loop(output + count * BUCKET, BUCKET, output):
            y = ys + vector * y_stride + at
            turned = bits.turn_back(y.load(BUCKET).pick(bits.OUTPUT_ORDER))
            y.store(
                simd.multiply_add(turned, (factors + at).load(BUCKET), (bias + at).load(BUCKET))
            )
