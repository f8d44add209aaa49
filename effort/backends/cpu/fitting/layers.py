"""Attention, RoPE and SwiGLU for a calibration's windows, on every core and into MLX's memory."""

from typing import Any

import mlx.core as mx
import numpy as np

from effort.backends.cpu import simd
from effort.backends.cpu.flow import Pointer, Variable, loop
from effort.backends.cpu.layers.functions import exp, silu
from effort.backends.cpu.native import Kernel, Task, target
from effort.backends.cpu.simd import Vec
from effort.backends.cpu.workspace import Workspace

_ROWS = 4  # of a product, whose sums are in registers together
_STRIP = 1 << 14  # values for a task
TURNED = 16  # pairs that `turn` takes at once


def new_array(*shape: int) -> tuple[mx.array, np.ndarray]:
    """An fp32 array of MLX's, and a view of it for a kernel to fill. MLX reuses its memory."""
    array = mx.zeros(shape, stream=mx.cpu)
    return array, np.asarray(array)


def _lanes() -> int:
    return 64 if target().has("avx512bw") else 16


def _whole_and_rest(start: Any, stop: Vec) -> list[tuple[int, Any, Vec]]:
    """The lanes, start and end of two loops. `start` is a multiple of 16."""
    return [(16, start, stop & -16), (1, stop & -16, stop)]


def _product(
    left: Pointer, down: Vec, across: Vec, rows: Vec, terms: Vec, right: Pointer, out: Pointer
) -> None:
    """`out[r] = sum(left[r * down + i * across] * right[i])`, for rows of lanes."""
    lanes = _lanes()
    for first in loop(rows, _ROWS):
        starts = [left + simd.minimum(first + r, rows - 1) * down for r in range(_ROWS)]
        sums = [Variable(simd.full(lanes, 0.0, "f4")) for _ in starts]
        for i in loop(terms):
            term = (right + i * lanes).load(lanes)
            for total, start in zip(sums, starts, strict=True):
                total.value = simd.multiply_add(term, start[i * across], total.value)
        for r, total in enumerate(sums):
            (out + (first + r) * lanes).store(total.value)


@Kernel
def _attend(
    task: Task,
    q: Pointer,
    k: Pointer,
    v: Pointer,
    bias: Pointer,
    scale: Vec,
    strides: Pointer,
    sinks: Pointer,
    sizes: Pointer,
    memory: Pointer,
    out: Pointer,
) -> None:
    """A task has a run of one head's queries as its lanes, so the softmax sums across no lanes."""
    heads, group, length, seen, size, value_size, causal, room = (sizes[n] for n in range(8))
    lanes, one = _lanes(), length.like(1)
    runs = (length + lanes - 1) // lanes
    window, head, first = (
        task.number // runs // heads,
        task.number // runs % heads,
        task.number % runs * lanes,
    )
    count = simd.minimum(length - first, lanes)
    keys = simd.where(causal > 0, first + count + seen - length, seen)
    q, k, v, bias = (
        array + window * strides[n * 3] + its * strides[n * 3 + 1]
        for n, (array, its) in enumerate(
            zip((q, k, v, bias), (head, head // group, head // group, head), strict=True)
        )
    )
    turned = memory + task.thread * (room * 2 + seen * value_size)
    scores, values = turned + room, turned + room * 2
    turned.clear(size * lanes)
    for t in loop(count):
        for i in loop(size):
            turned[i * lanes + t] = q[(first + t) * strides[2] + i] * scale
    _product(k, strides[5], one, keys, size, turned, scores)
    peak = Variable(simd.full(lanes, sinks[head], "f4"))
    for key in loop(keys):
        (scores + key * lanes).add((bias + key * strides[11] + first).load(lanes))
        peak.value = simd.maximum(peak.value, (scores + key * lanes).load(lanes))
    total = Variable(exp(peak.value * -1.0 + sinks[head]))
    for key in loop(keys):  # a denormal weight would slow the next product
        weight = exp(simd.maximum((scores + key * lanes).load(lanes) - peak.value, -60.0))
        (scores + key * lanes).store(weight)
        total.value += weight
    for key in loop(keys):  # a head's values lie far apart, in few of the cache's sets
        (v + (key + 8) * strides[8]).prefetch()
        for width, start, end in _whole_and_rest(0, value_size):
            for i in loop(end, width, start):
                (values + key * value_size + i).store((v + key * strides[8] + i).load(width))
    _product(values, one, value_size, value_size, keys, scores, turned)
    scores.store(total.value.like(1.0) / total.value)
    for t in loop(count):
        place = out + ((window * length + first + t) * heads + head) * value_size
        for i in loop(value_size):
            place[i] = turned[i * lanes + t] * scores[t]


def attend(
    work: Workspace,
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    bias: np.ndarray,
    scale: float,
    sinks: np.ndarray,
    causal: bool,
) -> mx.array:
    """`softmax(scale * q @ k.T + bias) @ v` for `[windows, heads, tokens, size]`, with sinks."""
    (windows, heads, length, size), seen, lanes = q.shape, k.shape[2], _lanes()
    q, k, v = (a if a.strides[3] == 4 else a.copy() for a in (q, k, v))
    distinct = bias[tuple(slice(None if step else 1) for step in bias.strides[:2])]
    by_key = np.zeros((*distinct.shape[:2], seen, length + -length % lanes), np.float32)
    by_key[..., :length] = distinct.swapaxes(2, 3)
    arrays = q, k, v, np.broadcast_to(by_key, (windows, heads, *by_key.shape[2:]))
    strides = np.array([array.strides[:3] for array in arrays], "i8") // 4
    room = (max(seen, size, v.shape[3]) + _ROWS) * lanes
    sizes = np.array(
        [heads, heads // k.shape[1], length, seen, size, v.shape[3], causal, room], "i8"
    )
    result, out = new_array(windows, length, heads, v.shape[3])
    with work.lock:
        memory = work.scratch("attention", work.threads * (2 * room + v[0, 0].size), "f4")
        job = _attend(*arrays, float(scale), strides, sinks, sizes, memory, out)
        work.run([(job, windows * heads * -(-length // lanes))])
    return result.swapaxes(1, 2)


@Kernel
def _turn(
    task: Task, x: Pointer, sizes: Pointer, turns: Pointer, direction: Vec, out: Pointer
) -> None:
    """One token of one window."""
    heads, length, size, *strides = (sizes[n] for n in range(6))
    window, token, half = task.number // length, task.number % length, size // 2
    for head in loop(heads):
        source = x + window * strides[0] + head * strides[1] + token * strides[2]
        place = out + ((window * heads + head) * length + token) * size
        for i in loop(half, TURNED):
            a, b = ((source + i + side).load(TURNED) for side in (0, half))
            cos, sin = ((turns + token * size + i + side).load(TURNED) for side in (0, half))
            (place + i).store(a * cos - b * sin * direction)
            (place + half + i).store(b * cos + a * sin * direction)


def turn(work: Workspace, x: np.ndarray, turns: np.ndarray, direction: float) -> mx.array:
    """Each value of a head's first half with its fellow in the second. A token's `turns` are their
    cosines and then their sines."""
    x = x if x.strides[3] == 4 else x.copy()
    result, out = new_array(*x.shape)
    sizes = np.array([*x.shape[1:], *(stride // 4 for stride in x.strides[:3])], "i8")
    work.run([(_turn(x, sizes, turns, direction, out), len(x) * x.shape[2])])
    return result


@Kernel
def _gate(task: Task, gates: Pointer, values: Pointer, count: Vec, out: Pointer) -> None:
    first = task.number * _STRIP
    stop = simd.minimum(first + _STRIP, count)
    for lanes, start, end in _whole_and_rest(first, stop):
        for i in loop(end, lanes, start):
            gate = (gates + i).load(lanes)
            gate = simd.where(gate < -60.0, gate.like(-60.0), gate)
            (out + i).store(silu(gate) * (values + i).load(lanes))


def swiglu(work: Workspace, gates: np.ndarray, values: np.ndarray) -> mx.array:
    """`silu(gates) * values`. A gate stops at -60, since a denormal would slow what follows."""
    result, out = new_array(*values.shape)
    given = np.ascontiguousarray(gates), np.ascontiguousarray(values), out.size, out
    work.run([(_gate(*given), max(-(-out.size // _STRIP), 1))])
    return result


@Kernel
def _gate_back(
    task: Task, gates: Pointer, values: Pointer, given: Pointer, count: Vec, out: Pointer
) -> None:
    first = task.number * _STRIP
    for lanes, start, end in _whole_and_rest(first, simd.minimum(first + _STRIP, count)):
        for i in loop(end, lanes, start):
            gate, value, d_out = ((each + i).load(lanes) for each in (gates, values, given))
            passed = gate.like(1.0) / (exp(simd.minimum(gate * -1.0, 60.0)) + 1.0)
            (out + i).store(d_out * value * passed * (gate - gate * passed + 1.0))
            (out + count + i).store(d_out * gate * passed)


def swiglu_gradients(work: Workspace, *arrays: np.ndarray) -> mx.array:
    """Of the gates and of the values, from those two and the gradient of the result."""
    result, out = new_array(2, *arrays[0].shape)
    job = _gate_back(*map(np.ascontiguousarray, arrays), out[0].size, out)
    work.run([(job, max(-(-out[0].size // _STRIP), 1))])
    return result
