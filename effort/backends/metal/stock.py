"""The matmul of the rotated formats from MLX's stock operations, with none of our kernels.

A rank's rows are MLX's own 2-bit packing, so `quantized_matmul` takes them as they are. It reads
every loaded row, and those that are not chosen meet an input of zero: the answers are the same, but
a lower effort saves no time.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from effort.backends import Matmul, one_by_one
from effort.backends.metal import packed
from effort.backends.metal.packed import BUCKET, ExpertLayout, PackedWords
from effort.backends.metal.products import Result
from effort.backends.metal.shared import checked
from effort.formats import Matrix, selection
from effort.formats.planes import RANK_OFFSETS, SCALES

_HIGH_BITS = mx.array(0xAAAAAAAA, mx.uint32)


class StockMatmul(NamedTuple):
    matrices: PackedWords

    def __call__(self, x: mx.array, experts: mx.array | None, effort: float) -> Result:
        x, experts = checked(x, experts, self.matrices.inputs)
        if not len(x):
            return mx.zeros((0, self.matrices.outputs)), mx.zeros((0,), mx.int32)
        if experts is None:
            return self._of_expert(0, x, effort)
        # Experts differ in their shapes, so the host has to learn which are chosen.
        chosen = np.minimum(np.asarray(experts), len(self.matrices.layouts) - 1)
        results = [
            self._of_expert(expert, x[mx.array(np.flatnonzero(chosen == expert))], effort)
            for expert in np.unique(chosen).tolist()
        ]
        back = mx.array(np.argsort(np.argsort(chosen, kind="stable")))
        y, rows_read = (mx.concatenate(list(each))[back] for each in zip(*results, strict=True))
        return y, rows_read

    def _of_expert(self, expert: int, x: mx.array, effort: float) -> Result:
        first, last = self.matrices.first_lines[expert : expert + 2]
        layout, words = self.matrices.layouts[expert], self.matrices.data[first:last].flatten()
        wanted, stored = layout.wanted(effort), layout.deeper[0]
        if not stored:
            return mx.zeros((len(x), layout.outputs)), mx.zeros(len(x), mx.int32)
        x = x[:, words[:stored]]
        chosen = _chosen(x * words[layout.inputs :][:stored].view(mx.float32), layout, wanted)
        scales = words[layout.scales_at :][: stored * layout.scale_words].view(mx.uint8)
        steps = mx.array(SCALES / 2)[scales.reshape(stored, -1)[:, : layout.buckets]]

        rotated, bits_read = mx.array(0.0), mx.array(0)
        for rank, columns, bits, rows in _rows(words, layout):
            taken = mx.where(chosen[:, rank, columns], x[:, columns] * 4.0**-rank, 0)
            middles = -(1.5 if bits == 2 else 1.0) * steps[columns]
            rotated += mx.quantized_matmul(taken, rows, steps[columns], middles, False, BUCKET, 2)
            bits_read += bits * chosen[:, rank, columns].sum(axis=1)
        y = mx.hadamard_transform(rotated.reshape(len(x), -1, BUCKET), 1.0).reshape(len(x), -1)
        factors = words[layout.factors_at : layout.scales_at].view(mx.float32)
        return y[:, : layout.outputs] * factors, bits_read // layout.row_bits


def _rows(words: mx.array, layout: ExpertLayout) -> Iterator[tuple[int, slice, int, mx.array]]:
    """The rank, the columns, the bits to a weight, and the rows as two bits to a weight."""
    for rank in range(len(RANK_OFFSETS)):
        reached, whole = layout.deeper[2 * rank : 2 * rank + 2]
        if whole:
            rows = words[layout.rank_at(rank) : layout.halves_at(rank)]
            yield rank, slice(whole), 2, rows.reshape(whole, -1)
        if reached > whole:
            halves = words[layout.halves_at(rank) : layout.rank_at(rank + 1)]
            rows = mx.stack([halves, halves << 1], axis=1) & _HIGH_BITS
            yield rank, slice(whole, reached), 1, rows.reshape(reached - whole, -1)


def _chosen(scores: mx.array, layout: ExpertLayout, wanted: int) -> mx.array:
    """`[T, ranks, stored columns]`: whether each row reaches its vector's cutoff."""
    if not wanted:
        return mx.ones((len(scores), len(RANK_OFFSETS), scores.shape[1]), mx.bool_)
    bins = (mx.abs(scores).view(mx.int32) >> selection.BIN_SHIFT) - selection.FIRST_BIN
    bins = mx.minimum(bins, selection.BINS - 1)[:, None]
    bins = mx.where(bins > 0, bins + mx.array(RANK_OFFSETS)[:, None], 0)
    by_bit = [bins[:, bit // 2, :count] for bit, count in enumerate(layout.deeper) if count]
    cutoff = mx.sort(mx.concatenate(by_bit, axis=1), axis=1)[:, -wanted]
    return bins >= mx.maximum(cutoff, 1)[:, None, None]


class StockMultiplier:
    name = "metal (MLX's quantized_matmul)"
    together = staticmethod(one_by_one)

    def place(self, matrices: Sequence[Matrix]) -> Matmul:
        return StockMatmul(packed.load(matrices))
