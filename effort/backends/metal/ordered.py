"""What FP16 and Q8 share: ranking the buckets, and a product of at most three launches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from effort.backends.metal import products, stages
from effort.backends.metal.kernel import LANES, THREADS, ceil_div, launch
from effort.backends.metal.products import TILE, Result, zeros
from effort.backends.metal.shared import Form, Shared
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

    @property
    def form(self) -> Form:
        return Form(SharedOrdered, self.bucket_size, len(self.means), self._ranks, self.inputs)

    @property
    def _ranks(self) -> int:
        return self.means.shape[1] // self.inputs

    @property
    def template(self) -> list[tuple[str, int]]:
        return [("BUCKET_SIZE", self.bucket_size)]

    def __call__(self, x: mx.array, experts: mx.array | None, effort: float) -> Result:
        return SharedOrdered([self])(x, experts, effort)[0]

    def every_row(self, x: mx.array, experts: mx.array | None) -> mx.array:
        return products.through_matmul(self.decode, self.buckets, self.outputs, x, experts)

    def in_blocks(self, x: mx.array, wanted: int) -> Result:
        """Many vectors for the first expert, each with its own rows."""

        def piece(x: mx.array, _: mx.array | None) -> list[mx.array]:
            reached = SharedOrdered([self]).score_rows(x, zeros())
            masks, rows_read = self.mark_rows(x, reached, wanted)
            return [self.batch_mul(x, masks), rows_read]

        most = products.vectors_per_launch(self.outputs, self.inputs)
        whole_blocks = most // BLOCK_VECTORS * BLOCK_VECTORS
        y, rows_read = products.in_pieces(piece, x, None, whole_blocks or most)
        return y, rows_read

    def mark_rows(self, x: mx.array, reached: mx.array, wanted: int) -> list[mx.array]:
        """For each vector and input, the ranks to read; and each vector's count of rows."""
        return launch(
            "markRows",
            [x, reached, self.means],
            [(x.shape, mx.uint16), ((len(x),), mx.int32)],
            (len(x),),
            inputs=self.inputs, ranks=self._ranks, shares=reached.shape[2], wanted=wanted,
        )  # fmt: skip

    def batch_mul(self, x: mx.array, masks: mx.array) -> mx.array:
        return launch(
            "batchMul",
            [x, masks, self.buckets, self.ranges, self.outliers],
            [((len(x), self.outputs), mx.float32)],
            (ceil_div(len(x), BLOCK_VECTORS), ceil_div(self.outputs, BLOCK_OUTPUTS)),
            template=self.template,
            inputs=self.inputs, outputs=self.outputs, ranks=self._ranks, pairs=self.pairs,
            vectors=len(x),
        )[0]  # fmt: skip

    def decode(self, buckets: mx.array, first: int, width: int) -> mx.array:
        return launch(
            "decodeBuckets",
            [buckets, self.ranges, self.outliers],
            [((len(buckets), self.inputs, width), mx.float32)],
            (ceil_div(width, TILE), self.inputs, len(buckets)),
            template=self.template,
            inputs=self.inputs, outputs=self.outputs, ranks=self._ranks, pairs=self.pairs,
            first=first, width=width,
        )[0]  # fmt: skip


class SharedOrdered(Shared[OrderedProduct]):
    def chosen_rows(self, x: mx.array, experts: mx.array | None, wanted: int) -> list[Result]:
        share = wanted / self.form.rows
        cheaper = len(x) * share >= BLOCK_COST * ceil_div(len(x), BLOCK_VECTORS)
        if experts is None and share < 1 and cheaper:
            return [each.in_blocks(x, wanted) for each in self.members]
        return super().chosen_rows(x, experts, wanted)

    def launches(self, x: mx.array, experts: mx.array, wanted: int) -> Sequence[mx.array]:
        reached = self.score_rows(x, experts) if wanted < self.form.rows else None
        parts, counts = self.bucket_mul(x, experts, reached, wanted)
        if parts.shape[1] == 1:
            return parts.squeeze(1), counts.swapaxes(0, 1).flatten()
        return sum_parts(parts, counts)

    @property
    def _sizes(self) -> dict[str, Any]:
        form = self.form
        return {
            "inputs": form.inputs,
            "rows": form.rows,
            "expert_count": form.expert_count,
            "members": len(self.members),
        }

    def score_rows(self, x: mx.array, experts: mx.array) -> mx.array:
        groups = ceil_div(self.members[0].groups, len(x))
        shares = min(ceil_div(self.form.inputs, THREADS), groups, MAX_SHARES)
        return launch(
            "scoreRows",
            [x, experts, *self.three("means")],
            [((len(x), len(self.members), shares, selection.BINS), mx.uint32)],
            (len(x), shares, len(self.members)),
            shares=shares,
            **self._sizes,
        )[0]

    def bucket_mul(
        self, x: mx.array, experts: mx.array, reached: mx.array | None, wanted: int
    ) -> list[mx.array]:
        """Partial sums and counts. Without `reached`, every row is read."""
        batches = ceil_div(self.form.rows, THREADS)
        most = ceil_div(self.members[0].groups, len(x) * self.tiles)
        # Whole batches for each part, or the last pass of every group would be half empty.
        parts = ceil_div(batches, ceil_div(batches, most))
        shares, tables = (0, zeros()) if reached is None else (reached.shape[2], reached)
        return launch(
            "bucketMul",
            [x, experts, tables, *self.three("buckets", "means", "ranges", "outliers")],
            [
                ((len(x), parts, sum(self.outputs)), mx.float32),
                ((len(x), len(self.members), parts), mx.int32),
            ],
            (len(x), self.tiles, parts),
            template=self.members[0].template,
            shares=shares, wanted=wanted, parts=parts,
            **self._sizes, **self.numbered("outputs"), **self.numbered("pairs"),
        )  # fmt: skip


def sum_parts(parts: mx.array, counts: mx.array) -> list[mx.array]:
    (vectors, count, outputs), members = parts.shape, counts.shape[1]
    return launch(
        "sumParts",
        [parts, counts],
        [((vectors, outputs), mx.float32), ((members * vectors,), mx.int32)],
        (ceil_div(outputs, LANES), vectors),
        outputs=outputs, parts=count, members=members, vectors=vectors,
    )  # fmt: skip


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
