"""The Planes product from MLX's stock operations alone, with none of our kernels.

A rank's rows are MLX's own 2-bit packing, so `quantized_matmul` takes them as they are. It reads
every loaded row, and those that are not chosen meet an input of zero: the answers are the same, but
a lower effort saves no time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from effort.backends import Product, Products, one_by_one
from effort.backends.metal import planes, products
from effort.backends.metal.planes import BUCKET, PlanesProduct
from effort.backends.metal.products import Result
from effort.backends.metal.shared import checked
from effort.formats import ByFormat, Matrix, Planes, selection
from effort.formats.planes import RANK_OFFSETS, SCALES


class StockProduct(NamedTuple):
    resident: PlanesProduct

    def __call__(self, x: mx.array, experts: mx.array | None, effort: float) -> Result:
        rows, scale_bytes, norms, factors, outputs, _ = self.resident
        _, ranks, inputs, _ = rows.shape
        wanted = selection.rows_wanted(effort, Planes.all_ranks * inputs)
        x, experts = checked(x, experts, inputs)
        if not len(x):
            return mx.zeros((0, outputs)), mx.zeros((0,), mx.int32)
        which = slice(1) if experts is None else mx.minimum(experts, len(rows) - 1)
        chosen = _chosen(x * norms[which], ranks, wanted)
        steps = mx.array(SCALES / 2)[scale_bytes]
        packed, middles = rows.view(mx.uint32), -1.5 * steps

        def add(rank: int) -> mx.array:
            taken = mx.where(chosen[:, rank], x * 4.0**-rank, 0)
            if isinstance(which, slice):
                return mx.quantized_matmul(
                    taken, packed[0, rank], steps[0], middles[0], False, BUCKET, 2
                )
            return mx.gather_qmm(
                taken[:, None], packed[:, rank], steps, middles, None, which, False, BUCKET, 2
            )

        rotated = sum(map(add, range(1, ranks)), add(0)).reshape(len(x), -1, BUCKET)
        y = mx.hadamard_transform(rotated, 1.0).reshape(len(x), -1) * factors[which]
        return y[:, :outputs], chosen.sum(axis=(1, 2))


def _chosen(scores: mx.array, ranks: int, wanted: int) -> mx.array:
    """`[T, ranks, in]`: whether each row reaches its vector's cutoff."""
    vectors, inputs = scores.shape
    if wanted >= ranks * inputs:
        return mx.ones((vectors, ranks, inputs), mx.bool_)
    bins = (mx.abs(scores).view(mx.int32) >> selection.BIN_SHIFT) - selection.FIRST_BIN
    bins = mx.minimum(bins, selection.BINS - 1)[:, None]
    bins = mx.where(bins > 0, bins + mx.array(RANK_OFFSETS[:ranks])[:, None], 0)
    cutoff = mx.sort(bins.reshape(vectors, -1), axis=1)[:, -wanted]
    return bins >= mx.maximum(cutoff, 1)[:, None, None]


class StockMultiplier:
    name = "metal (MLX's quantized_matmul)"
    _place = ByFormat(name, {Planes: planes.place})

    def place(self, matrices: Sequence[Matrix]) -> Product:
        return StockProduct(self._place[matrices[0].format](matrices, products.GROUPS))

    def together(self, members: Sequence[Product]) -> Products:
        return one_by_one(members)
