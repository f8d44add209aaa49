"""The kernels of the Planes product, on two matrices that share its launches."""

from collections.abc import Callable
from functools import cached_property

import mlx.core as mx
import numpy as np

from effort import reference
from effort.backends.metal import planes, shared
from effort.backends.metal.compare import expect, expect_close, expect_same
from effort.backends.metal.products import GROUPS
from effort.backends.metal.selftest import Case
from effort.formats import Matrix, Planes, selection
from effort.formats.planes import SCALES

EFFORT = 0.55
VECTORS = 2


def _rotated(matrix: Matrix) -> np.ndarray:
    """What each row adds before the product is turned back: `[ranks, in, 64 * n]`."""
    fields = matrix.tensors["planes"][..., None] >> np.arange(0, 8, 2) & 3
    steps = SCALES[matrix.tensors["scales"]].repeat(Planes.size, axis=1) / 2
    by_rank = fields.reshape(matrix.ranks, *steps.shape) - 1.5
    return by_rank * steps / 4.0 ** np.arange(matrix.ranks)[:, None, None]


class PlanesChecks:
    def __init__(self, outputs: int, inputs: int) -> None:
        self.inputs = inputs
        self.heights = (outputs, 70) if inputs >= shared.LEAST_INPUTS else (outputs,)

    def checks(self) -> dict[str, Callable[[], None]]:
        return {
            "chooseColumns": self._choose_columns,
            "planesMul": self._planes_mul,
            "turnBack": self._turn_back,
            "decodePlanes": self._decode_planes,
        }

    @cached_property
    def _cases(self) -> list[Case]:
        return [Case(Planes(), (outputs, self.inputs), VECTORS) for outputs in self.heights]

    @cached_property
    def _together(self) -> planes.SharedPlanes:
        return planes.SharedPlanes([planes.place(case.matrices, GROUPS) for case in self._cases])

    @property
    def _experts(self) -> mx.array:
        return mx.array(self._cases[0].experts)

    def _each(self, job: Callable[[Matrix, np.ndarray], np.ndarray]) -> list[list[np.ndarray]]:
        """For each vector, and each of the matrices that it goes to."""
        return [
            [job(case.matrices[case.experts[vector]], case.x[vector]) for case in self._cases]
            for vector in range(VECTORS)
        ]

    def _depths(self, matrix: Matrix, x: np.ndarray) -> np.ndarray:
        rows = reference.select_rows(matrix, x, EFFORT)
        return np.bincount(rows % self.inputs, minlength=self.inputs)

    def _list(self, matrix: Matrix, x: np.ndarray) -> np.ndarray:
        words = matrix.tensors["planes"].shape[1] // 8
        starts = np.arange(self.inputs, dtype=np.uint64) * words
        entries = x.view(np.uint32).astype(np.uint64) << 32 | starts
        return entries[np.lexsort([entries, (self._depths(matrix, x) - 1) % 5])]

    def _ends(self, matrix: Matrix, x: np.ndarray) -> np.ndarray:
        return np.bincount(self._depths(matrix, x), minlength=5)[1:].cumsum().astype(np.uint32)

    def _sums(self) -> np.ndarray:
        def sums(matrix: Matrix, x: np.ndarray) -> np.ndarray:
            read = np.arange(matrix.ranks)[:, None] < self._depths(matrix, x)
            return np.einsum("ri,rio->o", read * x, _rotated(matrix)).astype(np.float32)

        return np.array([np.concatenate(members) for members in self._each(sums)])

    def _choose_columns(self) -> None:
        wanted = selection.rows_wanted(EFFORT, Planes.all_ranks * self.inputs)
        x = mx.array(self._cases[0].x)
        listed, *counts = self._together.choose_columns(x, self._experts, wanted)
        ends, rows = np.array(self._each(self._ends)), np.array(self._each(self._depths)).sum(2)
        expect(counts, ends=ends, rows_read=rows.T.ravel().astype(np.int32))
        # Within one depth the order is the kernel's own.
        actual = np.array(listed)
        for at in np.ndindex(*rows.shape):
            for stretch in np.split(actual[at], ends[at]):
                stretch.sort()
        expect_same({"list": actual}, {"list": np.array(self._each(self._list))})

    def _planes_mul(self) -> None:
        listed, ends = (mx.array(np.array(self._each(job))) for job in (self._list, self._ends))
        parts = self._together.planes_mul(self._experts, listed, ends)
        expect_close(parts.sum(axis=1), self._sums())

    def _turn_back(self) -> None:
        shares = np.array([0.5, 1, -1, 0.25, 0.125, 0.125], np.float32)[:, None]
        y = self._together.turn_back(mx.array(self._sums()[:, None] * shares), self._experts)
        expected = self._each(lambda matrix, x: reference.bucket_mul(matrix, x, EFFORT))
        expect_close(y, np.array([np.concatenate(members) for members in expected]))

    def _decode_planes(self) -> None:
        matrices = [matrix.first_ranks(3) for matrix in self._cases[0].matrices]
        product = planes.place(matrices, GROUPS)
        first = Planes.size if product.outputs > Planes.size else 0
        expected = np.stack([_rotated(matrix).sum(axis=0)[:, first:] for matrix in matrices])
        dense = product.decode(product.planes, first, expected.shape[2])
        expect([dense], dense=expected.astype(np.float32))
