"""The kernels of the FP16 and Q8 products."""

from collections.abc import Callable, Iterator

import mlx.core as mx
import numpy as np

from effort import reference
from effort.backends.metal import ordered
from effort.backends.metal.compare import expect, expect_close
from effort.backends.metal.products import GROUPS
from effort.backends.metal.selftest import Case
from effort.formats import FP16, Q8, selection

EFFORT = 0.6


def _masks(case: Case, vector: int) -> np.ndarray:
    """What markRows should give for one vector and the first expert."""
    rows = reference.select_rows(case.matrices[0], case.x[vector], EFFORT)
    ranks, inputs = np.divmod(rows, case.x.shape[1])
    return np.bincount(inputs, 1 << ranks, case.x.shape[1]).astype(np.uint16)


def _reached(case: Case) -> np.ndarray:
    """What scoreRows should give."""
    pairs = zip(case.experts, case.x, strict=True)
    bins = [reference.ordered.row_bins(case.matrices[expert], x) for expert, x in pairs]
    counts = np.stack([np.bincount(each, minlength=selection.BINS) for each in bins])
    return np.cumsum(counts[:, ::-1], 1, np.uint32)[:, ::-1].copy()


def _wanted(product: ordered.OrderedMatmul) -> int:
    return selection.rows_wanted(EFFORT, product.bucket_size * product.inputs)


class OrderedChecks:
    def __init__(self, outputs: int, inputs: int) -> None:
        self.shape = outputs, inputs

    def checks(self) -> dict[str, Callable[[], None]]:
        return {
            "scoreRows": self._score_rows,
            "bucketMul": self._bucket_mul,
            "sumParts": self._sum_parts,
            "markRows": self._mark_rows,
            "batchMul": self._batch_mul,
            "decodeBuckets": self._decode_buckets,
        }

    def _cases(self) -> Iterator[tuple[Case, ordered.OrderedMatmul]]:
        for fmt in (Q8(), FP16()):
            if self.shape[0] % fmt.size == 0:
                case = Case(fmt, self.shape, 2)
                yield case, ordered.place(case.matrices, GROUPS)

    def _score_rows(self) -> None:
        for case, product in self._cases():
            shares = ordered.SharedOrdered([product]).score_rows(
                mx.array(case.x), mx.array(case.experts)
            )
            expect([shares.sum(axis=(1, 2))], reached=_reached(case))

    def _bucket_mul(self) -> None:
        for case, product in self._cases():
            x, experts, tables = map(
                mx.array, (case.x, case.experts, _reached(case)[:, None, None])
            )
            alone = ordered.SharedOrdered([product])
            parts, counts = alone.bucket_mul(x, experts, tables, _wanted(product))
            case.check([parts.sum(axis=1), counts.sum(axis=(1, 2))], EFFORT, routed=True)

    def _sum_parts(self) -> None:
        parts = np.random.default_rng(2).integers(0, 99, (2, *self.shape[::-1]), np.int32)
        actual = ordered.sum_parts(
            mx.array(parts.astype(np.float32)), mx.array(parts[..., :3].swapaxes(1, 2).copy())
        )
        sums = parts.sum(axis=1, dtype=np.int32)
        expect(actual, y=sums.astype(np.float32), rows_read=sums[:, :3].T.ravel())

    def _mark_rows(self) -> None:
        for case, product in self._cases():
            # The second vector is the one that the tables score with the first expert.
            x, tables = mx.array(case.x[1:]), mx.array(_reached(case)[1:, None, None])
            masks = _masks(case, 1)[None]
            actual = product.mark_rows(x, tables, _wanted(product))
            expect(actual, masks=masks, rows_read=np.bitwise_count(masks).sum(1, np.int32))

    def _batch_mul(self) -> None:
        for case, product in self._cases():
            masks = mx.array(np.stack([_masks(case, vector) for vector in range(len(case.x))]))
            expected = [reference.bucket_mul(case.matrices[0], x, EFFORT) for x in case.x]
            expect_close(product.batch_mul(mx.array(case.x), masks), np.stack(expected))

    def _decode_buckets(self) -> None:
        for case, product in self._cases():
            first = 64 if product.outputs > 64 else 0
            expected = np.stack([reference.decode(each).T[:, first:] for each in case.matrices])
            expect_close(product.decode(product.buckets, first, expected.shape[2]), expected)
