"""A matrix's inputs as bytes, and the sum of their outer products.

Four tokens' bytes of one input make a word, which is what an integer dot product takes. Without
VNNI its sums have 16 bits, so there the values keep to 6, and eight words are added at a time.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from effort.backends.cpu import dots, native, simd
from effort.backends.cpu.flow import LINE, Pointer, Variable, loop, stack, when
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.simd import Vec
from effort.backends.cpu.workspace import Workspace, aligned

LANES = 16
TILE = 256  # a task's square of the result
MOST_TOKENS = 512  # of a block
_RUN = 8  # words: 16 products of 63 and 31 fit 16 bits
_WORDS_AT_ONCE = 2048  # of each input; bounds the memory of the panels

Block = tuple[np.ndarray, ...]  # what `narrow` gives


def has_dot_products() -> bool:
    """Without these, BLAS in fp32 is as fast."""
    return native.target().has("avx2")


def largest() -> int:
    """Of a narrowed value. One more than this, added, makes it unsigned."""
    return 31 if has_dot_products() and not native.target().has_vnni else 127


def _dots() -> dots.Dots:
    return dots.VNNI if native.target().has_vnni else dots.PAIRS


def _panel() -> int:
    """Inputs whose words lie together, two registers of them: a block's fit the first cache."""
    return 32 if native.target().has("avx512bw") else 16


@Kernel
def _narrow(
    task: Task,
    x: Pointer,
    shares: Pointer,
    tokens: Vec,
    inputs: Vec,
    words: Pointer,
    steps: Pointer,
    squares: Pointer,
) -> None:
    first = task.number * TILE
    width = simd.minimum(inputs - first, TILE)
    peaks, sums, factors = (stack(TILE, "f4") for _ in range(3))
    peaks.clear(TILE)
    sums.clear(TILE)
    for token in loop(tokens):
        for i in loop(width, LANES):
            (x + (token + 4) * inputs + first + i).prefetch()
            size = abs((x + token * inputs + first + i).load(LANES)) * shares[token]
            (peaks + i).store(simd.maximum(size, (peaks + i).load(LANES)))
            (sums + i).add(size * size)
    for i in loop(width, LANES):
        step = (peaks + i).load(LANES) / float(largest())
        (steps + first + i).store(step)
        (squares + first + i).store((sums + i).load(LANES))
        (factors + i).store(simd.where(step > 1e-30, step.like(1.0) / step, 0.0))
    for token in loop(tokens, 4):
        for i in loop(width, LANES):
            word, factor = simd.full(LANES, 0, "i4"), (factors + i).load(LANES)
            for k in range(4):
                values = (x + (token + k) * inputs + first + i).load(LANES) * shares[token + k]
                word = word | (simd.nearest(values, factor) & 0xFF) << 8 * k
            (words + token // 4 * inputs + first + i).store(word)


def narrow(work: Workspace, x: np.ndarray, shares: np.ndarray) -> Block:
    """As `PlainArithmetic.narrow`, but to values of at most `largest`."""
    inputs = x.shape[1]
    if len(x) % 4 or inputs % LANES:
        x, shares = np.pad(x, ((0, -len(x) % 4), (0, -inputs % LANES))), np.pad(shares, (0, 3))
    x, shares = (np.ascontiguousarray(each, np.float32) for each in (x, shares))
    words = np.empty((len(x) // 4, x.shape[1]), "i4")
    steps, squares = np.empty((2, x.shape[1]), "f4")
    work.run([(_narrow(x, shares, *x.shape, words, steps, squares), -(-x.shape[1] // TILE))])
    return words.view("i1").reshape(*words.shape, 4)[:, :inputs], steps[:inputs], squares[:inputs]


@Kernel
def _gather(
    task: Task, words: Pointer, count: Vec, stride: Vec, order: Pointer, size: Vec, panels: Pointer
) -> None:
    """A run of a block's words, as `[panels, words, inputs of a panel]`. Added words are zeros."""
    across, first, length = _panel(), task.number * _RUN, count + (_RUN - 1) & -_RUN
    for i in loop(size, across):
        for word in loop(first + _RUN, start=first):
            place = panels + i * length + word * across
            place.store(simd.full(across, 0, "i4"))
            with when(word < count):
                for k in range(across):
                    (place + k).store((words + word * stride + order[i + k]).load())


@Kernel
def _add_sums(task: Task, panels: Pointer, length: Vec, sums: Pointer) -> None:
    """Each input's bytes, times the number that undoes making the others unsigned."""
    across = _panel()
    panel, total = panels + task.number * length * across, Variable(simd.full(across, 0, "i4"))
    for word in loop(length):
        words = (panel + word * across).load(across)
        for shift in (0, 8, 16, 24):
            total.value += words << shift >> 24
    (sums + task.number * across).store(total.value * -(largest() + 1))


class Laid(NamedTuple):
    """Blocks of tokens, as `_add_tile` takes them."""

    panels: Any  # `[blocks][panels, words, inputs of a panel]`
    sums: Any  # `[blocks, size]`, like `steps`
    steps: Any
    size: Any  # inputs, in whole panels


class Panels:
    """Room for so many blocks and words of the inputs in `order`."""

    def __init__(self, work: Workspace, order: np.ndarray, blocks: int, words: int) -> None:
        self._work, self._order = work, np.pad(order, (0, -len(order) % _panel())).astype("i8")
        size, self.ends = len(self._order), [0]
        sums, steps = (np.empty((blocks, size), dtype) for dtype in ("i4", "f4"))
        self.laid = Laid(aligned((words, size), "i4"), sums, steps, size)

    def extend(self, blocks: Sequence[Block]) -> None:
        (panels, sums, steps, size), gathers, adds = self.laid, [], []
        for values, its_steps, _ in blocks:
            assert len(values) <= MOST_TOKENS // 4
            number, room, length = len(self.ends) - 1, panels[self.ends[-1] :], _words(values)
            given = values.view("i4"), len(values), values.strides[0] // 4, self._order, size
            gathers.append((_gather(*given, room), length // _RUN))
            adds.append((_add_sums(room, length, sums[number]), size // _panel()))
            steps[number] = its_steps[self._order]
            self.ends.append(self.ends[-1] + length)
        self._work.run(gathers, adds)

    def clear(self) -> None:
        self.ends = [0]

    def add_product(self, other: Panels, out: np.ndarray) -> None:
        """`out += X.T @ Y`, of the same tokens. With itself, only the upper triangle counts."""
        tiles = itertools.product(range(0, self.laid.size, TILE), range(0, other.laid.size, TILE))
        corners = np.array([(i, j) for i, j in tiles if i <= j or other is not self], "i8")
        ends, below = np.array(self.ends, "i8"), 0 if other is self else self.laid.size
        job = _add_tile(self.laid, other.laid, ends, len(ends) - 1, corners, below, out)
        self._work.run([(job, len(corners))])


def _words(values: np.ndarray) -> int:
    return len(values) + -len(values) % _RUN


def _tile_rows(rows: Pointer, columns: Pointer, length: Vec, sums: Pointer) -> list[Vec]:
    """The integer products of a quarter of a panel's inputs with the halves of an unsigned one."""
    kind, across = _dots(), _panel()
    lanes, places = across // 2, [(r, half) for r in range(across // 4) for half in (0, 1)]
    totals = [Variable(simd.full(lanes, (sums + r).load(), "i4")) for r, _ in places]
    is_wide, run = kind.ways == 4, 2 if kind.ways == 4 else _RUN
    for first in loop(length * across, run * across):
        parts = [t.value if is_wide else simd.full(2 * lanes, 0, "i2") for t in totals]
        for word in range(0, run * across, across):
            halves = [(columns + first + word + at).load(lanes).view("u1") for at in (0, lanes)]
            for n, (r, half) in enumerate(places):
                row = simd.full(lanes, (rows + first + word + r).load(), "i4").view("i1")
                parts[n] = kind.add(parts[n], halves[half], row)
                parts[n] = parts[n] if is_wide else simd.in_order(parts[n])
        for total, part in zip(totals, parts, strict=True):
            total.value = part if is_wide else total.value + dots.pair_products(part, part.like(1))
    return [total.value for total in totals]


@Kernel
def _add_tile(
    task: Task,
    x: Laid,
    y: Laid,
    ends: Pointer,
    blocks: Vec,
    corners: Pointer,
    below: Vec,
    out: Pointer,
) -> None:
    """Rows more than `below` under the diagonal are left out."""
    top, left = corners[task.number * 2], corners[task.number * 2 + 1]
    height, width = simd.minimum(x.size - top, TILE), simd.minimum(y.size - left, TILE)
    across, lanes, together = _panel(), _panel() // 2, _panel() // 4
    tile, columns = stack(TILE * TILE, "f4"), stack(MOST_TOKENS // 4 * across, "i4")
    tile.clear(TILE * TILE)
    for block in loop(blocks):
        length, sides = ends[block + 1] - ends[block], ((x, top), (y, left))
        ours, theirs = (s.panels + ends[block] * s.size + at * length for s, at in sides)
        our_steps, their_steps = (s.steps + block * s.size + at for s, at in sides)
        share = length * (across * together) // TILE  # of the next block, for each run of rows
        for j in loop(width, across):
            for at in loop(length * across, across):
                words = (theirs + j * length + at).load(across)
                (columns + at).store(words.view("u1") + (largest() + 1))
            for i in loop(simd.minimum(height, below + left + j + across - top), together):
                for line in loop(share, LINE // 4):
                    ahead = j * length + i // together * share + line
                    (ours + length * x.size + ahead).prefetch()
                    (theirs + length * y.size + ahead).prefetch()
                rows = ours + (i & -across) * length + i % across
                totals = _tile_rows(rows, columns, length, x.sums + block * x.size + top + i)
                for n, total in enumerate(totals):
                    row, half = i + n // 2, n % 2 * lanes
                    factor = (their_steps + j + half).load(lanes) * our_steps[row]
                    (tile + j * TILE + row * across + half).add(total.to("f4") * factor)
    for i in loop(height):
        for j in loop(width, across):
            (out + (top + i + 4) * y.size + left + j).prefetch()
            (out + (top + i) * y.size + left + j).add((tile + j * TILE + i * across).load(across))


def gram(work: Workspace, blocks: Sequence[Block], order: np.ndarray) -> np.ndarray:
    """`X.T @ X` for the inputs in `order`, of blocks from `narrow`. Only its upper triangle."""
    lengths = np.array([_words(block[0]) for block in blocks], "i8")
    groups = (np.cumsum(lengths) - 1) // _WORDS_AT_ONCE
    panels = Panels(work, order, len(blocks), int(np.bincount(groups, lengths, 1).max()))
    out = np.zeros((panels.laid.size,) * 2, np.float32)
    for group in np.unique(groups):
        panels.clear()
        panels.extend([blocks[n] for n in np.flatnonzero(groups == group)])
        panels.add_product(panels, out)
    return np.ascontiguousarray(out[: len(order), : len(order)])
