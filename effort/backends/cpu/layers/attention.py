"""Rope, the KV cache and causal attention.

The tokens of a pass come in runs of equal length, each from one sequence. A run is described by the
address of its cache, the cache's capacity and its first position. A layer's cache is
`[keys or values, head, position % capacity, size]`: with a sliding window it is a ring.
"""

from typing import NamedTuple

import numpy as np

from effort.backends.cpu import simd
from effort.backends.cpu.flow import Pointer, Variable, loop, stack, when
from effort.backends.cpu.layers import LANES
from effort.backends.cpu.layers.functions import LOWEST, exp, tanh
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.product import MOST_TOKENS
from effort.backends.cpu.simd import Vec

KEYS = 64  # that stay in the cache while every token attends to them. A capacity is a multiple


class HeadShape(NamedTuple):
    size: int
    turned: int = 0  # the leading values, which rope turns in pairs
    neighbours: bool = False  # whether those pairs are neighbours, or from the two halves

    def partners(self) -> np.ndarray:
        places, half = np.arange(self.size), self.turned // 2
        others = (
            places ^ 1 if self.neighbours else np.where(places < half, places + half, places - half)
        )
        return np.where(places < self.turned, others, places)

    def turns(self, angles: np.ndarray, magnitude: float) -> np.ndarray:
        """`[token, 2, size]`: the factors of each value and of its partner, by its pair's angle."""
        places, turns = np.arange(self.turned), np.zeros((len(angles), 2, self.size), np.float32)
        pairs = places // 2 if self.neighbours else places % max(self.turned // 2, 1)
        signs = np.where(self.partners()[places] > places, -magnitude, magnitude)
        turns[:, 0] = 1
        turns[:, 0, : self.turned] = np.cos(angles)[:, pairs] * magnitude
        turns[:, 1, : self.turned] = np.sin(angles)[:, pairs] * signs
        return turns


def _turned(head: Pointer, turns: Pointer, token: Vec, shape: HeadShape) -> Vec:
    values, factors = head.load(shape.size), turns + token * (2 * shape.size)
    partners = values.pick(shape.partners().tolist())
    return values * factors.load(shape.size) + partners * (factors + shape.size).load(shape.size)


def _held(
    runs: Pointer, run: Vec, head: Vec, heads: Vec, size: int
) -> tuple[Pointer, Pointer, Vec, Vec]:
    """A head's keys and values, their capacity, and the run's first position."""
    address, capacity, position = (runs[run * 3 + n] for n in range(3))
    keys = Pointer.at(address, "f4") + head * capacity * size
    return keys, keys + heads * capacity * size, capacity, position


@Kernel
def remember(
    task: Task,
    k: Pointer,
    k_stride: Vec,
    v: Pointer,
    v_stride: Vec,
    runs: Pointer,
    tokens: Vec,
    kv_heads: Vec,
    turns: Pointer,
    *,
    shape: HeadShape,
) -> None:
    """Put a run's new keys and values in its cache."""
    size = shape.size
    for head in loop(kv_heads):
        keys, values, capacity, position = _held(runs, task.number, head, kv_heads, size)
        for t in loop(tokens):
            token, place = task.number * tokens + t, (position + t) % capacity * size
            key, value = k + token * k_stride + head * size, v + token * v_stride + head * size
            (keys + place).store(_turned(key, turns, token, shape))
            (values + place).store(value.load(size))


def _scores(query: list[Vec], keys: Pointer, first: Vec, last: Vec, size: int) -> Vec:
    """The dot products with `LANES` keys. Their sums across lanes are done together."""
    totals = []
    for n in range(LANES):
        key, total = keys + simd.minimum(first + n, last) * size, query[0].like(0.0)
        for part, values in enumerate(query):
            total = simd.multiply_add((key + part * values.lanes).load(values.lanes), values, total)
        pieces = simd.parts(total, LANES)
        totals.append(sum(pieces[1:], pieces[0]))
    while len(totals) > 1:
        pairs = zip(totals[::2], totals[1::2], strict=True)
        evens, odds = range(0, 2 * LANES, 2), range(1, 2 * LANES, 2)
        totals = [a.shuffle(b, evens) + a.shuffle(b, odds) for a, b in pairs]
    return totals[0]


@Kernel
def attend(
    task: Task,
    q: Pointer,
    q_stride: Vec,
    runs: Pointer,
    tokens: Vec,
    kv_heads: Vec,
    turns: Pointer,
    heads: Vec,
    scales: Pointer,
    window: Vec,
    cap: Vec,
    sinks: Pointer,
    out: Pointer,
    out_stride: Vec,
    *,
    shape: HeadShape,
) -> None:
    """One head of one run, with a running softmax.

    A token sees the last `window` tokens. A `cap` above zero bounds the scores, by tanh. A sink is
    a score with no value.
    """
    size, run, head = shape.size, task.number // heads, task.number % heads
    keys, values, capacity, position = _held(runs, run, head * kv_heads // heads, kv_heads, size)
    queries = q + run * tokens * q_stride + head * size
    results = out + run * tokens * out_stride + head * size
    peaks, sums, weights = stack(MOST_TOKENS, "f4"), stack(MOST_TOKENS, "f4"), stack(KEYS, "f4")
    lanes = 16 if simd.register_bytes() == 64 and size % 16 == 0 else LANES
    for t in loop(tokens):
        query, token = queries + t * q_stride, run * tokens + t
        query.store(_turned(query, turns, token, shape) * scales[token])
        (results + t * out_stride).store(simd.full(size, 0.0, "f4"))
        peaks[t], sums[t] = sinks[head], 1.0
    for first in loop(position + tokens, KEYS, simd.maximum(position + 1 - window, 0) & -KEYS):
        its_keys, its_values = (held + first % capacity * size for held in (keys, values))
        last_token = simd.minimum(tokens, first + (KEYS - 1) + window - position)
        for t in loop(last_token, start=simd.maximum(first - position, 0)):
            query_parts = simd.parts((queries + t * q_stride).load(size), lanes)
            start = simd.maximum(position + t + 1 - window - first, 0)
            stop = simd.minimum(position + t + 1 - first, KEYS)
            highest = Variable(simd.full(LANES, peaks[t], "f4"))
            for key in loop(stop, LANES, start):
                with when(t.equals(0)):  # the values are next, and they too come from memory
                    for line in loop(LANES * size, 16):
                        (its_values + key * size + line).prefetch()
                found = Variable(_scores(query_parts, its_keys, key, stop - 1, size))
                with when(cap > 0.0):
                    found.value = tanh(found.value / cap) * cap
                seen = simd.where(
                    simd.constant(range(LANES), "i4") < stop - key, found.value, LOWEST
                )
                (weights + (key - start)).store(seen)
                highest.value = simd.maximum(highest.value, seen)
            peak, total = simd.largest_lane(highest.value), Variable(simd.full(LANES, 0.0, "f4"))
            for key in loop(stop - start, LANES):
                (weights + key).store(exp((weights + key).load(LANES) - peak))
                total.value += (weights + key).load(LANES)
            faded = exp(simd.full(LANES, peaks[t] - peak, "f4")).lane(0)
            peaks[t], sums[t] = peak, sums[t] * faded + simd.lane_sum(total.value)
            mixed = Variable((results + t * out_stride).load(size) * faded)
            for key in loop(stop - start):
                value = (its_values + (start + key) * size).load(size)
                mixed.value = simd.multiply_add(value, weights[key], mixed.value)
            (results + t * out_stride).store(mixed.value)
    for t in loop(tokens):
        (results + t * out_stride).store((results + t * out_stride).load(size) / sums[t])
