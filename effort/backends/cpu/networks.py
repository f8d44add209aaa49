"""Sorting and transposing across registers: each lane is a problem of its own."""

from collections.abc import Iterator

from effort.backends.cpu import simd
from effort.backends.cpu.simd import Vec


def _odd_even_merge_sort(count: int) -> Iterator[tuple[int, int]]:
    """Batcher's network: 19 comparisons for 8 keys, 63 for 16."""

    def merge(wires: range) -> Iterator[tuple[int, int]]:
        if len(wires) == 2:
            yield wires[0], wires[1]
        else:
            yield from merge(wires[::2])
            yield from merge(wires[1::2])
            yield from zip(wires[1:-1:2], wires[2::2], strict=True)

    def sort(wires: range) -> Iterator[tuple[int, int]]:
        if len(wires) > 1:
            yield from sort(wires[: len(wires) // 2])
            yield from sort(wires[len(wires) // 2 :])
            yield from merge(wires)

    return sort(range(count))


def _exchange(keys: list[Vec], a: int, b: int) -> None:
    keys[a], keys[b] = simd.maximum(keys[a], keys[b]), simd.minimum(keys[a], keys[b])


def sort_falling(keys: list[Vec]) -> list[Vec]:
    keys = list(keys)
    for a, b in _odd_even_merge_sort(len(keys)):
        _exchange(keys, a, b)
    return keys


def merge_largest(kept: list[Vec], new: list[Vec]) -> tuple[list[Vec], Vec]:
    """Of two falling lists of 8: the largest 8, falling, and the largest of the others."""
    pairs = list(zip(kept, reversed(new), strict=True))
    keys = [simd.maximum(*pair) for pair in pairs]
    runner_up = simd.minimum(*pairs[0])
    for pair in pairs[1:]:
        runner_up = simd.maximum(runner_up, simd.minimum(*pair))
    for distance in (4, 2, 1):  # `keys` is bitonic, so three rounds sort it
        for a in range(8):
            if not a & distance:
                _exchange(keys, a, a + distance)
    return keys, runner_up


def transpose(vectors: list[Vec]) -> list[Vec]:
    """8 vectors of 16 halves into 16 vectors of 8."""
    for _ in range(3):
        vectors = [half for i in range(4) for half in simd.interleave(vectors[i], vectors[i + 4])]
    return [vector.part(start, 8) for start in (0, 8) for vector in vectors]
