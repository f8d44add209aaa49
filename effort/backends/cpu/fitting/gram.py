"""A matrix's inputs as bytes, and the sum of their outer products.

Four tokens' bytes of one input make a word, which is what an integer dot product takes. Without
VNNI its sums have 16 bits, so there the values keep to 6, and eight words are added at a time.
"""

from collections.abc import Sequence

import numpy as np

from effort.backends.cpu import dots, native, simd
from effort.backends.cpu.flow import LINE, Pointer, Variable, loop, stack, when
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.simd import Vec
from effort.backends.cpu.workspace import Workspace, aligned

LANES = 16
TILE = 256  # a task's square of the result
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
    return 8 * _dots().ways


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


def _tile_rows(rows: Pointer, columns: Pointer, length: Vec, sums: Pointer) -> list[Vec]:
    """The integer products of a quarter of a panel's inputs with the halves of another panel."""
    kind, across = _dots(), _panel()
    lanes, places = across // 2, [(r, half) for r in range(across // 4) for half in (0, 1)]
    totals = [Variable(simd.full(lanes, (sums + r).load(), "i4")) for r, _ in places]
    is_wide, run = kind.ways == 4, 1 if kind.ways == 4 else _RUN
    for first in loop(length * across, run * across):
        parts = [t.value if is_wide else simd.full(2 * lanes, 0, "i2") for t in totals]
        for word in range(0, run * across, across):
            halves = [(columns + first + word + half * lanes).load(lanes) for half in (0, 1)]
            unsigned = [half.view("u1") + (largest() + 1) for half in halves]
            for n, (r, half) in enumerate(places):
                row = simd.full(lanes, (rows + first + word + r).load(), "i4").view("i1")
                parts[n] = kind.add(parts[n], unsigned[half], row)
                parts[n] = parts[n] if is_wide else simd.in_order(parts[n])
        for total, part in zip(totals, parts, strict=True):
            total.value = part if is_wide else total.value + dots.pair_products(part, part.like(1))
    return [total.value for total in totals]


@Kernel
def _add_tile(
    task: Task,
    panels: Pointer,
    ends: Pointer,
    blocks: Vec,
    sums: Pointer,
    steps: Pointer,
    corners: Pointer,
    size: Vec,
    out: Pointer,
) -> None:
    top, left = corners[task.number * 2], corners[task.number * 2 + 1]
    height, width = simd.minimum(size - top, TILE), simd.minimum(size - left, TILE)
    tile, across, lanes = stack(TILE * TILE, "f4"), _panel(), _panel() // 2
    tile.clear(TILE * TILE)
    for block in loop(blocks):
        step, length = steps + block * size, ends[block + 1] - ends[block]
        its, following = (panels + ends[block + n] * size for n in (0, 1))
        share = length * (across * across // 4) // TILE  # of the next block's, for each run of rows
        for j in loop(width, across):
            for i in loop(height, across // 4):
                ahead = following + j * length + i // (across // 4) * share
                for line in loop(share, LINE // 4):
                    for corner in (top, left):
                        (ahead + corner * length + line).prefetch()
                with when(top + i < left + j + across):
                    rows = its + (top + i & -across) * length + i % across
                    columns, undoing = its + (left + j) * length, sums + block * size + top + i
                    for n, total in enumerate(_tile_rows(rows, columns, length, undoing)):
                        row, column = i + n // 2, j + n % 2 * lanes
                        factor = (step + left + column).load(lanes) * step[top + row]
                        (tile + j * TILE + row * across + n % 2 * lanes).add(total.to("f4") * factor)
    for i in loop(height):
        for j in loop(width, across):
            (out + (top + i) * size + left + j).add((tile + j * TILE + i * across).load(across))


def gram(work: Workspace, blocks: Sequence[Block], order: np.ndarray) -> np.ndarray:
    """`X.T @ X` for the inputs in `order`, of blocks from `narrow`. Only its upper triangle."""
    padded = np.pad(order, (0, -len(order) % _panel())).astype("i8")
    size = len(padded)
    out = np.zeros((size, size), np.float32)
    corners = np.array([(i, j) for i in range(0, size, TILE) for j in range(i, size, TILE)], "i8")
    lengths = np.array([len(block[0]) + -len(block[0]) % _RUN for block in blocks], "i8")
    groups = (np.cumsum(lengths) - 1) // _WORDS_AT_ONCE
    room = aligned((int(np.bincount(groups, lengths, 1).max()), size), "i4")
    for group in np.unique(groups):
        some = [blocks[n] for n in np.flatnonzero(groups == group)]
        ends = np.cumsum([0, *lengths[groups == group]], dtype="i8")
        steps = np.stack([block[1][padded] for block in some])
        sums, gathers, adds = np.empty(steps.shape, "i4"), [], []
        for (values, *_), its, start, stop in zip(some, sums, ends, ends[1:], strict=False):
            given, length = (values.view("i4"), len(values), values.strides[0] // 4), stop - start
            gathers.append((_gather(*given, padded, size, room[start:]), length // _RUN))
            adds.append((_add_sums(room[start:], length, its), size // _panel()))
        tiles = _add_tile(room, ends, len(some), sums, steps, corners, size, out)
        work.run(gathers, adds, [(tiles, len(corners))])
    return np.ascontiguousarray(out[: len(order), : len(order)])
