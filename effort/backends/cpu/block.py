"""What lies between the products of a Llama block, so that a token never has to leave the kernels.

Every width is a multiple of `LANES`. A stride is the distance between two tokens' rows.
"""

import math

from effort.backends.cpu import simd
from effort.backends.cpu.flow import Pointer, Variable, loop, stack, when
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.simd import Vec

LANES = 8
MOST_TOKENS = 258
GATE_RUN = 2048  # neurons for each task
_KEYS = 64  # that stay in the cache while every token attends to them
_LOWEST = -1e30


def _exp(x: Vec) -> Vec:
    """To fp32's precision. Below -87 it gives nearly zero, and above 87 it stops growing."""
    x = simd.where(x < -87.0, x.like(-87.0), simd.where(x > 87.0, x.like(87.0), x))
    power = simd.nearest(x, 1 / math.log(2))
    rest = x
    for part in (0.693359375, math.log(2) - 0.693359375):  # the first product is exact
        rest = simd.multiply_add(power.to("f4"), -part, rest)
    series = rest.like(1 / math.factorial(7))
    for n in reversed(range(7)):
        series = simd.multiply_add(series, rest, 1 / math.factorial(n))
    return series * (power + 127 << 23).view("f4")


@Kernel
def add_and_norm(
    task: Task,
    hidden: Pointer,
    width: Vec,
    change: Pointer,
    change_stride: Vec,
    weight: Pointer,
    eps: Vec,
    out: Pointer,
) -> None:
    """Add `change` to a token's hidden state, and give the sum's RMS norm."""
    state, squares = hidden + task.number * width, Variable(simd.full(LANES, 0.0, "f4"))
    for i in loop(width, LANES):
        value = (state + i).load(LANES) + (change + task.number * change_stride + i).load(LANES)
        (state + i).store(value)
        squares.value = simd.multiply_add(value, value, squares.value)
    root = simd.sqrt(simd.lane_sum(squares.value) / width + eps)
    for i in loop(width, LANES):
        value = (state + i).load(LANES) * (root.like(1.0) / root) * (weight + i).load(LANES)
        (out + task.number * width + i).store(value)


@Kernel
def gate(task: Task, gates: Pointer, ups: Pointer, stride: Vec, width: Vec) -> None:
    """SwiGLU, left in place of the gates."""
    runs = (width + (GATE_RUN - 1)) // GATE_RUN
    row, first = task.number // runs * stride, task.number % runs * GATE_RUN
    for i in loop(simd.minimum(first + GATE_RUN, width), 2 * LANES, first):
        value = (gates + row + i).load(2 * LANES)
        gated = value / (_exp(value * -1.0) + 1.0) * (ups + row + i).load(2 * LANES)
        (gates + row + i).store(gated)


def _turned(head: Pointer, turns: Pointer, norm: Pointer, eps: Vec, size: int, normed: bool) -> Vec:
    """One head after its norm, if the model has one, and rope. `turns` has cosines, then sines."""
    values, half = head.load(size), size // 2
    if normed:
        squares = [part * part for part in _parts(values, LANES)]
        mean = simd.lane_sum(sum(squares[1:], squares[0])) / size
        values = values / simd.sqrt(mean + eps) * norm.load(size)
    a, b, cos, sin = *_parts(values, half), *_parts(turns.load(size), half)
    return simd.concatenate([a * cos - b * sin, a * sin + b * cos])


def _parts(vector: Vec, lanes: int) -> list[Vec]:
    return [vector.part(start, lanes) for start in range(0, vector.lanes, lanes)]


def _held(cache: Pointer, head: Vec) -> tuple[Pointer, Pointer]:
    """`cache` has the addresses of a layer's keys and values, and the stride between heads."""
    keys, values = (Pointer.at(cache[n], "f4") + head * cache[2] for n in (0, 1))
    return keys, values


@Kernel
def remember(
    task: Task,
    k: Pointer,
    v: Pointer,
    stride: Vec,
    tokens: Vec,
    turns: Pointer,
    norm: Pointer,
    eps: Vec,
    cache: Pointer,
    position: Pointer,
    *,
    size: int,
    normed: bool,
) -> None:
    """Put one head's new keys and values in the cache."""
    keys, values = _held(cache, task.number)
    for t in loop(tokens):
        source, place = t * stride + task.number * size, (position[0] + t) * size
        (keys + place).store(_turned(k + source, turns + t * size, norm, eps, size, normed))
        (values + place).store((v + source).load(size))


def _scores(query: list[Vec], keys: Pointer, first: Vec, last: Vec, size: int) -> Vec:
    """The dot products with `LANES` keys. Their sums across lanes are done together."""
    totals = []
    for n in range(LANES):
        key, total = keys + simd.minimum(first + n, last) * size, query[0].like(0.0)
        for part, values in enumerate(query):
            total = simd.multiply_add((key + part * values.lanes).load(values.lanes), values, total)
        pieces = _parts(total, LANES)
        totals.append(sum(pieces[1:], pieces[0]))
    while len(totals) > 1:
        pairs = zip(totals[::2], totals[1::2], strict=True)
        evens, odds = range(0, 2 * LANES, 2), range(1, 2 * LANES, 2)
        totals = [a.shuffle(b, evens) + a.shuffle(b, odds) for a, b in pairs]
    return simd.where(simd.constant(range(LANES), "i4") <= last - first, totals[0], _LOWEST)


@Kernel
def attend(
    task: Task,
    q: Pointer,
    stride: Vec,
    tokens: Vec,
    turns: Pointer,
    norm: Pointer,
    eps: Vec,
    scales: Pointer,
    cache: Pointer,
    position: Pointer,
    sharing: Vec,
    out: Pointer,
    *,
    size: int,
    normed: bool,
) -> None:
    """Causal attention for one head, with a running softmax. `sharing` heads have the same keys."""
    keys, values = _held(cache, task.number // sharing)
    queries, results = q + task.number * size, out + task.number * size
    peaks, sums, weights = stack(MOST_TOKENS, "f4"), stack(MOST_TOKENS, "f4"), stack(_KEYS, "f4")
    lanes = 16 if simd.register_bytes() == 64 and size % 16 == 0 else LANES
    for t in loop(tokens):
        query = queries + t * stride
        query.store(_turned(query, turns + t * size, norm, eps, size, normed) * scales[t])
        (results + t * stride).store(simd.full(size, 0.0, "f4"))
        peaks[t], sums[t] = _LOWEST, 0.0
    for first in loop(position[0] + tokens, _KEYS):
        for t in loop(tokens, start=simd.maximum(first - position[0], 0)):
            query_parts = _parts((queries + t * stride).load(size), lanes)
            count = simd.minimum(position[0] + t + 1 - first, _KEYS)
            highest = Variable(simd.full(LANES, peaks[t], "f4"))
            for key in loop(count, LANES):
                with when(t.equals(0)):  # the values are next, and they too come from memory
                    for line in loop(LANES * size, 16):
                        (values + (first + key) * size + line).prefetch()
                found = _scores(query_parts, keys + first * size, key, count - 1, size)
                (weights + key).store(found)
                highest.value = simd.maximum(highest.value, found)
            peak, total = simd.largest_lane(highest.value), Variable(simd.full(LANES, 0.0, "f4"))
            for key in loop(count, LANES):
                (weights + key).store(_exp((weights + key).load(LANES) - peak))
                total.value += (weights + key).load(LANES)
            faded = _exp(simd.full(LANES, peaks[t] - peak, "f4")).lane(0)
            peaks[t], sums[t] = peak, sums[t] * faded + simd.lane_sum(total.value)
            mixed = Variable((results + t * stride).load(size) * faded)
            for key in loop(count):
                value = (values + (first + key) * size).load(size)
                mixed.value = simd.multiply_add(value, weights[key], mixed.value)
            (results + t * stride).store(mixed.value)
    for t in loop(tokens):
        (results + t * stride).store((results + t * stride).load(size) / sums[t])
