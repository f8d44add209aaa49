"""What FP16 and Q8 share: ranking the buckets, and a product of at most three launches."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from effort.backends.metal import products, stages
from effort.backends.metal.kernel import LANES, THREADS, ceil_div, launch
from effort.backends.metal.products import TILE, Result, zeros
from effort.backends.metal.stages import Weights
from effort.formats import Matrix, selection

WORD_OUTPUTS = 32  # a weight takes as many bits as its bucket has outputs
MAX_SHARES = 32  # every threadgroup of bucketMul adds up this many tables to find the cutoff
BLOCK_VECTORS, BLOCK_OUTPUTS = 64, 128  # what a threadgroup of batchMul takes
# By a count of instructions, a block costs about as much as this many vectors that read every row.
BLOCK_COST = 16


def rank(weights: Weights, size: int, pipeline: str) -> list[mx.array]:
    """The bucket rows, their means and the peaks."""
    if pipeline == "fused":
        return stages.rank_buckets(weights, size)
    halves, peaks = stages.to_half(weights)
    values, indices = stages.sort_abs(*stages.prepare_vals_idxs(halves))
    rows = stages.bucketize(stages.pre_bucketize(values, indices, size))
    return [rows, stages.make_stats(rows, size), peaks]


class OrderedProduct(NamedTuple):
    """The experts of one projection, stacked as bucketMul.metal reads them."""

    buckets: mx.array
    means: mx.array
    ranges: mx.array
    outliers: mx.array
    bucket_size: int
    outputs: int
    inputs: int
    pairs: int
    groups: int = products.GROUPS

    def __call__(self, x: mx.array, experts: mx.array | None, effort: float) -> Result:
        wanted = selection.rows_wanted(effort, self.bucket_size * self.inputs)
        x, experts = products.checked(x, experts, self.inputs)
        if not len(x):
            return products.nothing(self.outputs)
        expert_count, rows = self.means.shape
        if wanted >= rows and products.suits_matmul(len(x), experts, expert_count):
            y = products.through_matmul(self.decode, self.buckets, self.outputs, x, experts)
            return y, mx.full(len(x), rows, mx.int32)
        most = products.vectors_per_launch(self.outputs, self.inputs)
        most = most // BLOCK_VECTORS * BLOCK_VECTORS or most
        y, rows_read = products.in_pieces(partial(self._piece, wanted), x, experts, most)
        return y, rows_read

    def _piece(self, wanted: int, x: mx.array, experts: mx.array | None) -> list[mx.array]:
        rows = self.means.shape[1]
        in_blocks = len(x) * wanted / rows >= BLOCK_COST * ceil_div(len(x), BLOCK_VECTORS)
        routes = zeros() if experts is None else experts
        reached = self.score_rows(x, routes) if wanted < rows else None
        if in_blocks and experts is None and reached is not None:
            masks, rows_read = self.mark_rows(x, reached, wanted)
            return [self.batch_mul(x, masks), rows_read]
        parts, counts = self.bucket_mul(x, routes, reached, wanted)
        if parts.shape[1] == 1:
            return [parts.squeeze(1), counts.squeeze(1)]
        return sum_parts(parts, counts)

    @property
    def _ranks(self) -> int:
        return self.means.shape[1] // self.inputs

    @property
    def _template(self) -> list[tuple[str, int]]:
        return [("BUCKET_SIZE", self.bucket_size)]

    def score_rows(self, x: mx.array, experts: mx.array) -> mx.array:
        expert_count, rows = self.means.shape
        shares = min(ceil_div(self.inputs, THREADS), ceil_div(self.groups, len(x)), MAX_SHARES)
        return launch(
            "scoreRows",
            [x, experts, self.means],
            [((len(x), shares, selection.BINS), mx.uint32)],
            (len(x), shares),
            inputs=self.inputs, rows=rows, expert_count=expert_count, shares=shares,
        )[0]  # fmt: skip

    def bucket_mul(
        self, x: mx.array, experts: mx.array, reached: mx.array | None, wanted: int
    ) -> list[mx.array]:
        """Partial sums and counts. Without `reached`, every row is read."""
        expert_count, rows = self.means.shape
        tiles, batches = ceil_div(self.outputs, TILE), ceil_div(rows, THREADS)
        # Whole batches for each part, or the last pass of every group would be half empty.
        parts = ceil_div(batches, ceil_div(batches, ceil_div(self.groups, len(x) * tiles)))
        shares, tables = (0, zeros()) if reached is None else (reached.shape[1], reached)
        return launch(
            "bucketMul",
            [x, experts, tables, self.buckets, self.means, self.ranges, self.outliers],
            [((len(x), parts, self.outputs), mx.float32), ((len(x), parts), mx.int32)],
            (len(x), tiles, parts),
            template=self._template,
            inputs=self.inputs, outputs=self.outputs, rows=rows, pairs=self.pairs,
            expert_count=expert_count, shares=shares, wanted=wanted, parts=parts,
        )  # fmt: skip

    def mark_rows(self, x: mx.array, reached: mx.array, wanted: int) -> list[mx.array]:
        """For each vector and input, the ranks to read; and each vector's count of rows."""
        return launch(
            "markRows",
            [x, reached, self.means],
            [(x.shape, mx.uint16), ((len(x),), mx.int32)],
            (len(x),),
            inputs=self.inputs, ranks=self._ranks, shares=reached.shape[1], wanted=wanted,
        )  # fmt: skip

    def batch_mul(self, x: mx.array, masks: mx.array) -> mx.array:
        return launch(
            "batchMul",
            [x, masks, self.buckets, self.ranges, self.outliers],
            [((len(x), self.outputs), mx.float32)],
            (ceil_div(len(x), BLOCK_VECTORS), ceil_div(self.outputs, BLOCK_OUTPUTS)),
            template=self._template,
            inputs=self.inputs, outputs=self.outputs, ranks=self._ranks, pairs=self.pairs,
            vectors=len(x),
        )[0]  # fmt: skip

    def decode(self, buckets: mx.array, first: int, width: int) -> mx.array:
        return launch(
            "decodeBuckets",
            [buckets, self.ranges, self.outliers],
            [((len(buckets), self.inputs, width), mx.float32)],
            (ceil_div(width, TILE), self.inputs, len(buckets)),
            template=self._template,
            inputs=self.inputs, outputs=self.outputs, ranks=self._ranks, pairs=self.pairs,
            first=first, width=width,
        )[0]  # fmt: skip


def sum_parts(parts: mx.array, counts: mx.array) -> list[mx.array]:
    vectors, count, outputs = parts.shape
    results = [((vectors, outputs), mx.float32), ((vectors,), mx.int32)]
    groups = (ceil_div(outputs, LANES), vectors)
    return launch("sumParts", [parts, counts], results, groups, outputs=outputs, parts=count)


def stats_of(matrices: Sequence[Matrix], columns: slice) -> list[np.ndarray]:
    return [matrix.tensors["bucket.stats"][:, columns] for matrix in matrices]


def place(matrices: Sequence[Matrix], groups: int) -> OrderedProduct:
    """Without ranges or outliers, which only Q8 has."""
    first = matrices[0]
    rows, words = first.ranks * first.inputs, ceil_div(first.outputs, WORD_OUTPUTS)
    return OrderedProduct(
        products.stack([each.tensors["buckets"] for each in matrices], mx.uint32, (rows, words)),
        products.stack(stats_of(matrices, slice(3, 4)), mx.uint16, (rows,)),
        zeros(), zeros(), first.format.size, first.outputs, first.inputs, 0, groups,
    )  # fmt: skip
