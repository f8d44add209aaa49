"""Rope, the KV cache and causal attention.

The tokens of a pass come in runs of equal length, each from one sequence. A layer's cache is
`[keys or values, head, position % capacity, size]`: with a sliding window it is a ring.
"""

from typing import Any, NamedTuple

import numpy as np

from effort.backends.cpu import simd
from effort.backends.cpu.flow import Pointer, Rows, Variable, loop, stack, when
from effort.backends.cpu.layers import LANES
from effort.backends.cpu.layers.functions import LOWEST, exp, tanh
from effort.backends.cpu.matmul import CHUNK_TOKENS
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.simd import Vec

KEYS = 64  # that stay in the cache while every token attends to them. A capacity is a multiple


class HeadShape(NamedTuple):
    size: int
    rotary: int = 0  # the leading values, which rope rotates in pairs
    interleaved: bool = False  # whether those pairs are neighbours, or from the two halves

    def partners(self) -> np.ndarray:
        places, half = np.arange(self.size), self.rotary // 2
        across = np.where(places < half, places + half, places - half)
        return np.where(places < self.rotary, places ^ 1 if self.interleaved else across, places)

    def cos_sin(self, angles: np.ndarray, magnitude: float) -> np.ndarray:
        """`[token, 2, size]`: the factors of each value and of its partner, by its pair's angle."""
        places, table = np.arange(self.rotary), np.zeros((len(angles), 2, self.size), np.float32)
        pairs = places // 2 if self.interleaved else places % max(self.rotary // 2, 1)
        signs = np.where(self.partners()[places] > places, -magnitude, magnitude)
        table[:, 0] = 1
        table[:, 0, : self.rotary] = np.cos(angles)[:, pairs] * magnitude
        table[:, 1, : self.rotary] = np.sin(angles)[:, pairs] * signs
        return table


class Runs(NamedTuple):
    """The runs of a pass, for one layer."""

    table: Any  # for each: its cache's address, the capacity, and its first position
    tokens: Any  # in each
    kv_heads: Any
    cos_sin: Any  # from `HeadShape.cos_sin`

    def rope(self, head: Pointer, token: Vec, shape: HeadShape) -> Vec:
        values, cos = head.load(shape.size), self.cos_sin + token * (2 * shape.size)
        partners = values.pick(shape.partners().tolist())
        return values * cos.load(shape.size) + partners * (cos + shape.size).load(shape.size)

    def cache(self, run: Vec, head: Vec, size: int) -> tuple[Pointer, Pointer, Vec, Vec]:
        """A head's keys and values, their capacity, and the run's first position."""
        address, capacity, position = (self.table[run * 3 + n] for n in range(3))
        keys = Pointer.at(address, "f4") + head * capacity * size
        return keys, keys + self.kv_heads * capacity * size, capacity, position


class Softmax(NamedTuple):
    """How one layer's scores become weights."""

    scales: Any  # of each token's query
    window: Any  # how many of the last tokens a token sees
    cap: Any  # above zero it bounds the scores, by tanh
    sinks: Any  # for each head, a score with no value


@Kernel
def update_cache(task: Task, k: Rows, v: Rows, runs: Runs, *, shape: HeadShape) -> None:
    """Put a run's new keys and values in its cache."""
    size = shape.size
    for head in loop(runs.kv_heads):
        keys, values, capacity, position = runs.cache(task.number, head, size)
        for t in loop(runs.tokens):
            token, place = task.number * runs.tokens + t, (position + t) % capacity * size
            (keys + place).store(runs.rope(k.row(token) + head * size, token, shape))
            (values + place).store((v.row(token) + head * size).load(size))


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
    task: Task, q: Rows, out: Rows, runs: Runs, heads: Vec, softmax: Softmax, *, shape: HeadShape
) -> None:
    """Attention for one head of one run, with a running softmax."""
    size, run, head = shape.size, task.number // heads, task.number % heads
    tokens, (scales, window, cap, sinks) = runs.tokens, softmax
    keys, values, capacity, position = runs.cache(run, head * runs.kv_heads // heads, size)
    queries, results = (Rows(e.row(run * tokens) + head * size, e.stride) for e in (q, out))
    peaks, sums, weights = stack(CHUNK_TOKENS, "f4"), stack(CHUNK_TOKENS, "f4"), stack(KEYS, "f4")
    lanes = 16 if simd.register_bytes() == 64 and size % 16 == 0 else LANES
    for t in loop(tokens):
        query, token = queries.row(t), run * tokens + t
        query.store(runs.rope(query, token, shape) * scales[token])
        results.row(t).store(simd.full(size, 0.0, "f4"))
        peaks[t], sums[t] = sinks[head], 1.0
    for first in loop(position + tokens, KEYS, simd.maximum(position + 1 - window, 0) & -KEYS):
        its_keys, its_values = (held + first % capacity * size for held in (keys, values))
        last_token = simd.minimum(tokens, first + (KEYS - 1) + window - position)
        for t in loop(last_token, start=simd.maximum(first - position, 0)):
            query_parts = simd.parts(queries.row(t).load(size), lanes)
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
                inside = simd.constant(range(LANES), "i4") < stop - key
                seen = simd.where(inside, found.value, LOWEST)
                (weights + (key - start)).store(seen)
                highest.value = simd.maximum(highest.value, seen)
            peak, total = simd.largest_lane(highest.value), Variable(simd.full(LANES, 0.0, "f4"))
            for key in loop(stop - start, LANES):
                (weights + key).store(exp((weights + key).load(LANES) - peak))
                total.value += (weights + key).load(LANES)
            faded = exp(simd.full(LANES, peaks[t] - peak, "f4")).lane(0)
            peaks[t], sums[t] = peak, sums[t] * faded + simd.lane_sum(total.value)
            mixed = Variable(results.row(t).load(size) * faded)
            for key in loop(stop - start):
                value = (its_values + (start + key) * size).load(size)
                mixed.value = simd.multiply_add(value, weights[key], mixed.value)
            results.row(t).store(mixed.value)
    for t in loop(tokens):
        results.row(t).store(results.row(t).load(size) / sums[t])
