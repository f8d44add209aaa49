"""A matrix's inputs as bytes, and the sum of their outer products.

Four tokens' bytes of one input make a word, which is what an integer dot product takes. AVX2 has
none for bytes that cannot saturate, so there a word is two tokens, widened.
"""

from collections.abc import Sequence

import numpy as np

from effort.backends.cpu import native, simd
from effort.backends.cpu.flow import Pointer, Variable, loop, stack, when
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.simd import Vec
from effort.backends.cpu.workspace import Workspace, aligned

LANES = 16
TILE = 256  # a task's square of the result
_WORDS_AT_ONCE = 1024  # of each input; bounds the memory of the panels


@Kernel
def _narrow(
    task: Task, x: Pointer, tokens: Vec, inputs: Vec, words: Pointer, steps: Pointer
) -> None:
    first = task.number * TILE
    width = simd.minimum(inputs - first, TILE)
    peaks, factors = stack(TILE, "f4"), stack(TILE, "f4")
    peaks.clear(TILE)
    for token in loop(tokens):
        for i in loop(width, LANES):
            size = abs((x + token * inputs + first + i).load(LANES))
            (peaks + i).store(simd.maximum(size, (peaks + i).load(LANES)))
    for i in loop(width, LANES):
        step = (peaks + i).load(LANES) / 127.0
        (steps + first + i).store(step)
        (factors + i).store(simd.where(step > 1e-30, step.like(1.0) / step, 0.0))
    for token in loop(tokens, 4):
        for i in loop(width, LANES):
            word, factor = simd.full(LANES, 0, "i4"), (factors + i).load(LANES)
            for k in range(4):
                values = (x + (token + k) * inputs + first + i).load(LANES)
                word = word | (simd.nearest(values, factor) & 0xFF) << 8 * k
            (words + token // 4 * inputs + first + i).store(word)


def narrow(work: Workspace, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For fp32 `x[tokens, in]`: int8 `[ceil(tokens / 4), in, 4]`, and each input's step."""
    inputs = x.shape[1]
    if len(x) % 4 or inputs % LANES:
        x = np.pad(x, ((0, -len(x) % 4), (0, -inputs % LANES)))
    x = np.ascontiguousarray(x, np.float32)
    words, steps = np.empty((len(x) // 4, x.shape[1]), "i4"), np.empty(x.shape[1], "f4")
    work.run([(_narrow(x, *x.shape, words, steps), -(-x.shape[1] // TILE))])
    return words.view("i1").reshape(*words.shape, 4)[:, :inputs], steps[:inputs]


def has_dot_products() -> bool:
    """Without these, BLAS in fp32 is as fast."""
    return native.target().has("avx2")


def _in_bytes() -> bool:
    return native.target().has_vnni


def _panel() -> int:
    """Inputs whose words lie together, two registers of them: a block's fit the first cache."""
    return 32 if _in_bytes() else 16


def _dot(total: Vec, left: Vec, right: Vec) -> Vec:
    """Of bytes, the left ones are unsigned."""
    if _in_bytes():
        operands = left.view("u1"), right.view("i1")
        return simd.intrinsic("llvm.x86.avx512.vpdpbusd.512", total, *operands)
    pairs = left.view("i2"), right.view("i2")
    return total + simd.intrinsic("llvm.x86.avx2.pmadd.wd", *pairs, like=total)


@Kernel
def _add_sums(
    task: Task, panels: Pointer, length: Vec, ends: Pointer, blocks: Vec, sums: Pointer
) -> None:
    """Each input's bytes in each block, times the -128 that undoes making the others unsigned."""
    size = _panel()
    panel, ones = panels + task.number * length * size, simd.full(LANES, 0x01010101, "i4")
    for block in loop(blocks):
        for half in (0, LANES):
            total = Variable(simd.full(LANES, 0, "i4"))
            for word in loop(ends[block + 1], start=ends[block]):
                total.value = _dot(total.value, ones, (panel + word * size + half).load(LANES))
            (sums + (task.number * blocks + block) * size + half).store(total.value * -128)


def _tile_rows(
    rows: Pointer, columns: Pointer, start: Vec, stop: Vec, sums: Pointer
) -> list[list[Vec]]:
    """The integer products of a quarter of a panel's inputs with another's, over one block."""
    size, lanes = _panel(), _panel() // 2
    totals = [
        [Variable(simd.full(lanes, (sums + r).load(), "i4")) for _ in range(2)]
        for r in range(size // 4)
    ]
    for word in loop(stop * size, size, start * size):
        vectors = [(columns + word + half).load(lanes) for half in (0, lanes)]
        vectors = [vector ^ -0x7F7F7F80 for vector in vectors] if _in_bytes() else vectors
        for r, pair in enumerate(totals):
            row = simd.full(lanes, (rows + word + r).load(), "i4")
            for total, vector in zip(pair, vectors, strict=True):
                total.value = _dot(total.value, vector, row)
    return [[total.value for total in pair] for pair in totals]


@Kernel
def _add_tile(
    task: Task,
    panels: Pointer,
    length: Vec,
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
        step = steps + block * size
        for j in loop(width, across):
            columns = panels + (left + j) * length
            for i in loop(height, across // 4):
                panel, within = (top + i) // across, (top + i) % across
                with when(top + i < left + j + across):
                    rows = panels + panel * length * across + within
                    its_sums = sums + (panel * blocks + block) * across + within
                    totals = _tile_rows(rows, columns, ends[block], ends[block + 1], its_sums)
                    for r, pair in enumerate(totals):
                        for half, total in zip((0, lanes), pair, strict=True):
                            factor = (step + left + j + half).load(lanes) * step[top + i + r]
                            (tile + (i + r) * TILE + j + half).add(total.to("f4") * factor)
    for i in loop(height):
        for j in loop(width, LANES):
            (out + (top + i) * size + left + j).add((tile + i * TILE + j).load(LANES))


def _words(values: np.ndarray, order: np.ndarray) -> np.ndarray:
    """A block as `[panels, words, inputs of a panel]`."""
    words = values.view("i4")[..., 0].take(order, axis=1)
    if _in_bytes():
        return words.reshape(len(words), -1, _panel()).swapaxes(0, 1)
    halves = words.view("i2")  # each of two tokens: shifts widen one of them, with its sign
    pairs = np.stack([(halves << 8 >> 8).view("i4"), (halves >> 8).view("i4")], axis=1)
    return pairs.reshape(2 * len(words), -1, _panel()).swapaxes(0, 1)


def gram(
    work: Workspace, blocks: Sequence[tuple[np.ndarray, np.ndarray]], order: np.ndarray
) -> np.ndarray:
    """`X.T @ X` for the inputs in `order`, of blocks from `narrow`. Only its upper triangle."""
    padded, across = np.pad(order, (0, -len(order) % _panel())), _panel()
    size = len(padded)
    out = np.zeros((size, size), np.float32)
    corners = np.array([(i, j) for i in range(0, size, TILE) for j in range(i, size, TILE)], "i8")
    lengths = np.array([len(values) * (1 if _in_bytes() else 2) for values, _ in blocks], "i8")
    groups = np.cumsum(lengths) // _WORDS_AT_ONCE
    for group in np.unique(groups):
        some = [blocks[n] for n in np.flatnonzero(groups == group)]
        ends = np.cumsum([0, *lengths[groups == group]], dtype="i8")
        panels = aligned((size // across, int(ends[-1]), across), "i4")
        for (values, _), start, stop in zip(some, ends, ends[1:], strict=False):
            panels[:, start:stop] = _words(values, padded)
        steps = np.stack([step[padded] for _, step in some])
        sums = np.zeros((len(panels), len(some), across), "i4")
        given = panels, int(ends[-1]), ends, len(some), sums
        if _in_bytes():
            work.run([(_add_sums(*given), len(panels))])
        work.run([(_add_tile(*given, steps, corners, size, out), len(corners))])
    return np.ascontiguousarray(out[: len(order), : len(order)])
