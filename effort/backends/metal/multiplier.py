"""`bucket_mul` on the GPU: at most three launches a token's product, and nothing read back."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from effort.backends.metal.kernel import LANES, THREADS, ceil_div, launch
from effort.formats import Q8, Matrix, selection

TILE = 1024  # outputs a threadgroup, as in product.h
BATCH = 512  # rows that a threadgroup scores at a time
GROUPS = 256  # threadgroups to aim for: a few for each core of the largest Apple GPU
MAX_SHARES = 32
BLOCK_VECTORS, BLOCK_OUTPUTS = 64, 128  # what a threadgroup of batchMul takes
# By a count of instructions, a block costs about as much as this many vectors that read every row.
BLOCK_COST = 16
# A long prompt goes in pieces, which bounds the scratch memory and the time of one launch.
MAX_VECTORS = 256
MAX_WORK = 2**33


@cache
def _zeros() -> mx.array:
    """Sends every vector to the first expert, and stands in for inputs that are not read."""
    return mx.array(np.zeros(MAX_VECTORS, np.uint32))


class MetalProduct(NamedTuple):
    """The experts of one projection, stacked as bucketMul.metal reads them."""

    buckets: mx.array
    means: mx.array
    ranges: mx.array
    outliers: mx.array
    size: int
    outputs: int
    inputs: int
    pairs: int

    def __call__(
        self, x: mx.array, experts: mx.array | None, effort: float
    ) -> tuple[mx.array, mx.array]:
        wanted = selection.rows_wanted(effort, self.size * self.inputs)
        # The kernels would read past the end of either.
        if x.shape[1:] != (self.inputs,) or (experts is not None and experts.shape != x.shape[:1]):
            raise ValueError(f"expected x[T, {self.inputs}] and experts[T], got x{list(x.shape)}")
        if not len(x):
            return mx.zeros((0, self.outputs)), mx.zeros((0,), mx.int32)
        x = x.astype(mx.float32)
        experts = None if experts is None else experts.astype(mx.uint32)
        most = min(MAX_WORK // (self.outputs * self.inputs), MAX_VECTORS)
        most = most // BLOCK_VECTORS * BLOCK_VECTORS or most
        if len(x) <= most:
            return self._piece(x, experts, wanted)
        pieces = [
            self._piece(
                x[at : at + most], None if experts is None else experts[at : at + most], wanted
            )
            for at in range(0, len(x), most)
        ]
        return mx.concatenate([y for y, _ in pieces]), mx.concatenate([n for _, n in pieces])

    def _piece(
        self, x: mx.array, experts: mx.array | None, wanted: int
    ) -> tuple[mx.array, mx.array]:
        rows = self.means.shape[1]
        in_blocks = experts is None and (
            len(x) * min(wanted / rows, 1) >= BLOCK_COST * ceil_div(len(x), BLOCK_VECTORS)
        )
        experts = _zeros() if experts is None else experts
        reached = self.score_rows(x, experts) if wanted < rows else None
        if in_blocks:
            masks, rows_read = self.mark_rows(x, reached, wanted)
            return self.batch_mul(x, masks, every_row=reached is None), rows_read
        partial, counts = self.bucket_mul(x, experts, reached, wanted)
        if partial.shape[1] == 1:
            return partial.squeeze(1), counts.squeeze(1)
        y, rows_read = sum_parts(partial, counts)
        return y, rows_read

    def score_rows(self, x: mx.array, experts: mx.array) -> mx.array:
        count, rows = self.means.shape
        shares = min(ceil_div(self.inputs, THREADS), ceil_div(GROUPS, len(x)), MAX_SHARES)
        reached = ((len(x), shares, selection.BINS), mx.uint32)
        inputs, sizes = [x, experts, self.means], (self.inputs, rows, count, shares)
        return launch("scoreRows", inputs, sizes, [reached], (len(x), shares))[0]

    def bucket_mul(
        self, x: mx.array, experts: mx.array, reached: mx.array | None, wanted: int
    ) -> list[mx.array]:
        """Partial sums and counts. Without `reached`, every row is read."""
        count, rows = self.means.shape
        tiles = ceil_div(self.outputs, TILE)
        batches = ceil_div(rows, BATCH)
        # Whole batches for each part, or the last pass of every group would be half empty.
        parts = ceil_div(batches, ceil_div(batches, ceil_div(GROUPS, len(x) * tiles)))
        shares, reached = _tables(reached)
        return launch(
            "bucketMul",
            [x, experts, reached, self.buckets, self.means, self.ranges, self.outliers],
            (self.inputs, rows, count, shares, wanted, self.outputs, self.pairs, parts),
            [((len(x), parts, self.outputs), mx.float32), ((len(x), parts), mx.int32)],
            (len(x), tiles, parts),
            SIZE=self.size,
        )

    def mark_rows(self, x: mx.array, reached: mx.array | None, wanted: int) -> list[mx.array]:
        """For each vector and input, the ranks to read; and each vector's count of rows."""
        shares, reached = _tables(reached)
        sizes = (self.inputs, self.means.shape[1] // self.inputs, shares, wanted)
        results = [(x.shape, mx.uint16), ((len(x),), mx.int32)]
        return launch("markRows", [x, reached, self.means], sizes, results, (len(x),))

    def batch_mul(self, x: mx.array, masks: mx.array, every_row: bool) -> mx.array:
        ranks = self.means.shape[1] // self.inputs
        return launch(
            "batchMul",
            [x, masks, self.buckets, self.ranges, self.outliers],
            (self.inputs, ranks, self.outputs, self.pairs, len(x), int(every_row)),
            [((len(x), self.outputs), mx.float32)],
            (ceil_div(len(x), BLOCK_VECTORS), ceil_div(self.outputs, BLOCK_OUTPUTS)),
            SIZE=self.size,
        )[0]


def _tables(reached: mx.array | None) -> tuple[int, mx.array]:
    """The count of scoreRows' tables for a vector, and the tables. None of them means every row."""
    return (0, _zeros()) if reached is None else (reached.shape[1], reached)


def sum_parts(partial: mx.array, counts: mx.array) -> list[mx.array]:
    vectors, parts, outputs = partial.shape
    results = [((vectors, outputs), mx.float32), ((vectors,), mx.int32)]
    groups = (ceil_div(outputs, LANES), vectors)
    return launch("sumParts", [partial, counts], (outputs, parts), results, groups)


def _stack(tensors: list[np.ndarray], dtype: mx.Dtype, flat: bool = False) -> mx.array:
    """Copy each expert's rows straight into one MLX buffer, padded to whole items of `dtype`."""
    rows, width = tensors[0].shape
    items = ceil_div(width * tensors[0].itemsize, dtype.size)
    stacked = mx.zeros((len(tensors), rows) if flat else (len(tensors), rows, items), dtype)
    mx.eval(stacked)
    target = np.asarray(stacked).reshape(len(tensors), rows, items).view(tensors[0].dtype)
    for expert, tensor in enumerate(tensors):
        target[expert, :, :width] = tensor
    return stacked


class MetalMultiplier:
    name = "metal"

    def place(self, matrices: Sequence[Matrix]) -> MetalProduct:
        first = matrices[0]
        fmt = first.format
        stats = [matrix.tensors["bucket.stats"] for matrix in matrices]
        buckets = _stack([matrix.tensors["buckets"] for matrix in matrices], mx.uint32)
        means = _stack([each[:, 3:] for each in stats], mx.uint16, flat=True)
        ranges, outliers, pairs = _zeros(), _zeros(), 0
        if isinstance(fmt, Q8):
            ranges = _stack([each[:, :2] for each in stats], mx.uint32, flat=True)
            pairs = fmt.outlier_count(first.outputs)
        if pairs:
            outliers = _stack([matrix.tensors["outliers"] for matrix in matrices], mx.uint32)
        return MetalProduct(
            buckets, means, ranges, outliers, fmt.size, first.outputs, first.inputs, pairs
        )
