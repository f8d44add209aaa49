"""The matmul of FP16 and Q8, in at most three launches. Q8 adds ranges and outliers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from effort.backends.metal import products
from effort.backends.metal.kernel import LANES, THREADS, ceil_div, launch
from effort.backends.metal.products import TILE, Result, zeros
from effort.backends.metal.shared import Form, Shared, numbered, of_three
from effort.formats import Matrix, selection

WORD_OUTPUTS = 32  # a weight takes as many bits as its bucket has outputs
MAX_SHARES = 32  # every threadgroup of bucketMul adds up this many tables to find the cutoff
BLOCK_VECTORS, BLOCK_OUTPUTS = 64, 128  # what a threadgroup of batchMul takes
# By a count of instructions, a block costs about as much as this many vectors that read every row.
BLOCK_COST = 16


class OrderedMatmul(NamedTuple):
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
        experts, rows = self.means.shape
        return Form(SharedOrdered, self.bucket_size, experts, self.inputs, rows)

    @property
    def _sizes(self) -> dict[str, Any]:
        return {"inputs": self.inputs, "ranks": self.means.shape[1] // self.inputs}

    @property
    def _to_dequantize(self) -> dict[str, Any]:
        template = [("BUCKET_SIZE", self.bucket_size)]
        return {"template": template, "outputs": self.outputs, "pairs": self.pairs, **self._sizes}

    def __call__(self, x: mx.array, experts: mx.array | None, effort: float) -> Result:
        return SharedOrdered([self])(x, experts, effort)[0]

    def every_row(self, x: mx.array, experts: mx.array | None) -> mx.array:
        """Dequantize a band of outputs at a time, for MLX's matmul."""
        buckets = self.buckets[:1] if experts is None else self.buckets
        per_step = len(buckets) * self.inputs * mx.float32.size * products.DECODED_STEP
        width = max(products.DECODED_BYTES // per_step, 1) * products.DECODED_STEP

        def band(x: mx.array, buckets: mx.array, first: int, routing: Any) -> mx.array:
            dense = self.decode(buckets, first, min(width, self.outputs - first))
            return mx.gather_mm(x, dense, **routing) if routing else x @ dense.squeeze(0)

        experts = None if experts is None else mx.minimum(experts, len(buckets) - 1)
        return products.through_mlx(band, range(0, self.outputs, width), buckets, x, experts)

    def in_blocks(self, x: mx.array, wanted: int) -> Result:
        """Many vectors for the first expert, each with its own rows."""

        def chunk(x: mx.array) -> list[mx.array]:
            reached = SharedOrdered([self]).score_rows(x, zeros())
            masks, rows_read = self.mark_rows(x, reached, wanted)
            return [self.batch_mul(x, masks), rows_read]

        most = products.vectors_per_launch(self.outputs, self.inputs)
        whole_blocks = most // BLOCK_VECTORS * BLOCK_VECTORS
        y, rows_read = products.in_chunks(chunk, whole_blocks or most, x)
        return y, rows_read

    def mark_rows(self, x: mx.array, reached: mx.array, wanted: int) -> list[mx.array]:
        """For each vector and input, the ranks to read; and each vector's count of rows."""
        return launch(
            "markRows",
            [x, reached, self.means],
            [(x.shape, mx.uint16), ((len(x),), mx.int32)],
            (len(x),),
            shares=reached.shape[2], wanted=wanted, **self._sizes,
        )  # fmt: skip

    def batch_mul(self, x: mx.array, masks: mx.array) -> mx.array:
        return launch(
            "batchMul",
            [x, masks, self.buckets, self.ranges, self.outliers],
            [((len(x), self.outputs), mx.float32)],
            (ceil_div(len(x), BLOCK_VECTORS), ceil_div(self.outputs, BLOCK_OUTPUTS)),
            vectors=len(x), **self._to_dequantize,
        )[0]  # fmt: skip

    def decode(self, buckets: mx.array, first: int, width: int) -> mx.array:
        return launch(
            "decodeBuckets",
            [buckets, self.ranges, self.outliers],
            [((len(buckets), self.inputs, width), mx.float32)],
            (ceil_div(width, TILE), self.inputs, len(buckets)),
            first=first, width=width, **self._to_dequantize,
        )[0]  # fmt: skip


class SharedOrdered(Shared):
    """The launches of one to three FP16 or Q8 projections."""

    def __init__(self, members: Sequence[OrderedMatmul]) -> None:
        super().__init__(members)
        self.members, form = members, members[0].form
        self._size, self._rows = form.bucket_size, form.rows
        self._sizes: dict[str, Any] = {"inputs": form.inputs, "rows": form.rows}
        self._sizes |= {"expert_count": form.expert_count, "members": len(members)}

    def _wanted(self, effort: float) -> int:
        return selection.rows_wanted(effort, self._size * self.inputs)

    def _arrays(self, *fields: str) -> list[mx.array]:
        return [getattr(each, field) for field in fields for each in of_three(self.members)]

    def results(self, x: mx.array, experts: mx.array | None, effort: float) -> list[Result]:
        """A long batch takes a cheaper way where there is one."""
        share = self._wanted(effort) / self._rows
        enough = products.MATMUL_VECTORS * (1 if experts is None else self.expert_count)
        if share >= 1 and len(x) >= enough:
            rows_read = mx.full(len(x), self._rows, mx.int32)
            return [(each.every_row(x, experts), rows_read) for each in self.members]
        cheaper = len(x) * share >= BLOCK_COST * ceil_div(len(x), BLOCK_VECTORS)
        if experts is None and share < 1 and cheaper:
            return [each.in_blocks(x, self._wanted(effort)) for each in self.members]
        return super().results(x, experts, effort)

    def run(self, x: mx.array, experts: mx.array | None, effort: float) -> Sequence[mx.array]:
        def chunk(x: mx.array, experts: mx.array | None) -> Sequence[mx.array]:
            experts, wanted = zeros() if experts is None else experts, self._wanted(effort)
            reached = self.score_rows(x, experts) if wanted < self._rows else None
            parts, counts = self.bucket_mul(x, experts, reached, wanted)
            if parts.shape[1] == 1:
                return parts.squeeze(1), counts.swapaxes(0, 1).flatten()
            return sum_parts(parts, counts)

        most = products.vectors_per_launch(sum(self.outputs), self.inputs)
        return products.in_chunks(chunk, most, x, experts)

    def score_rows(self, x: mx.array, experts: mx.array) -> mx.array:
        shares = min(ceil_div(self.inputs, THREADS), ceil_div(self.groups, len(x)), MAX_SHARES)
        return launch(
            "scoreRows",
            [x, experts, *self._arrays("means")],
            [((len(x), len(self.members), shares, selection.BINS), mx.uint32)],
            (len(x), shares, len(self.members)),
            shares=shares,
            **self._sizes,
        )[0]

    def bucket_mul(
        self, x: mx.array, experts: mx.array, reached: mx.array | None, wanted: int
    ) -> list[mx.array]:
        """Partial sums and counts. Without `reached`, every row is read."""
        batches, tiles = ceil_div(self._rows, THREADS), self.tiles(TILE)
        most = ceil_div(self.groups, len(x) * tiles)
        # Whole batches for each part, or the last pass of every group would be half empty.
        parts = ceil_div(batches, ceil_div(batches, most))
        shares, tables = (0, zeros()) if reached is None else (reached.shape[2], reached)
        return launch(
            "bucketMul",
            [x, experts, tables, *self._arrays("buckets", "means", "ranges", "outliers")],
            [
                ((len(x), parts, sum(self.outputs)), mx.float32),
                ((len(x), len(self.members), parts), mx.int32),
            ],
            (len(x), tiles, parts),
            template=[("BUCKET_SIZE", self._size)],
            shares=shares, wanted=wanted, parts=parts, **self._sizes,
            **numbered("outputs", self.outputs),
            **numbered("pairs", [m.pairs for m in self.members]),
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


def place(matrices: Sequence[Matrix], groups: int) -> OrderedMatmul:
    first, tensors = matrices[0], [each.tensors for each in matrices]

    def stack(part: str, columns: slice, dtype: mx.Dtype, *width: int) -> mx.array:
        rows = [each[part][:, columns] for each in tensors]
        return products.stack(rows, dtype, (first.loaded_rows, *width))

    is_q8, everything = "outliers" in first.tensors, slice(None)
    pairs = first.tensors["outliers"].shape[1] // 2 if is_q8 else 0
    return OrderedMatmul(
        stack("buckets", everything, mx.uint32, ceil_div(first.outputs, WORD_OUTPUTS)),
        stack("bucket.stats", slice(3, 4), mx.uint16),
        stack("bucket.stats", slice(0, 2), mx.uint32) if is_q8 else zeros(),
        stack("outliers", everything, mx.uint32, pairs) if pairs else zeros(),
        first.format.size, first.outputs, first.inputs, pairs, groups,
    )  # fmt: skip
