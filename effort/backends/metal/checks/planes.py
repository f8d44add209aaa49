"""The kernels of the Planes and Fitted product, on two matrices that share its launches."""

from collections.abc import Callable
from functools import cached_property

import mlx.core as mx
import numpy as np

from effort import reference
from effort.backends.metal import products, rotated
from effort.backends.metal.compare import expect, expect_close
from effort.backends.metal.selftest import Case
from effort.formats import Fitted, Matrix, fitted
from effort.formats.planes import SCALES

EFFORT = 0.55
VECTORS = 3
PARTS = 2


def _rotated(matrix: Matrix, depths: np.ndarray) -> np.ndarray:
    """The weights before they are turned back, `[in, 64 * n]`, read to these depths."""
    codes, scales = fitted.unpack(matrix.tensors)
    cells = 256 >> depths[:, None].astype(np.int64)
    return ((codes // cells + 0.5) * cells / 128 - 1) * SCALES[scales].repeat(Fitted.size, axis=1)


def _sums(matrix: Matrix, x: np.ndarray, effort: float) -> np.ndarray:
    rows = reference.select_rows(matrix, x, effort)
    ranks = np.bincount(rows % matrix.inputs, minlength=matrix.inputs)
    return x @ _rotated(matrix, np.minimum(2 * ranks, matrix.tensors["depths"]))


class PlanesChecks:
    def __init__(self, outputs: int, inputs: int) -> None:
        self.shapes = (outputs, inputs), (70, inputs)

    def checks(self) -> dict[str, Callable[[], None]]:
        return {
            "planesMul": self._planes_mul,
            "inverseRotation": self._inverse_rotation,
            "widenPlanes": self._widen_planes,
        }

    @cached_property
    def _cases(self) -> list[Case]:
        return [Case(Fitted(), shape, VECTORS) for shape in self.shapes]

    @cached_property
    def _shared(self) -> rotated.SharedRotated:
        placed = [rotated.place(case.matrices, products.GROUPS) for case in self._cases]
        return rotated.SharedRotated(placed)

    def _each(self, job: Callable[..., np.ndarray], effort: float, routed: bool) -> np.ndarray:
        """A row for each vector, with the results of the matrices that it goes to side by side."""
        pairs = zip(self._cases[0].experts * routed, self._cases[0].x, strict=True)
        return np.array([
            np.hstack([job(case.matrices[expert], x, effort) for case in self._cases])
            for expert, x in pairs
        ])  # fmt: skip

    def _common_inputs(self, effort: float, routed: bool) -> list[mx.array]:
        experts, tables = self._cases[0].experts * routed, self._shared.tables(effort)
        return [mx.array(experts), mx.array(tables), *self._shared.data]

    def _planes_mul(self) -> None:
        x, unread = mx.array(self._cases[0].x), products.zeros(np.float32)
        for together in rotated.TILES:
            settings = (EFFORT, True) if together == 1 else (1.0, False)
            launch = self._shared.planes_mul(VECTORS, PARTS, together)
            parts, rows_read = launch([x, unread, *self._common_inputs(*settings)])
            counts = self._each(reference.rows_read, *settings)  # type: ignore[arg-type]
            expect([rows_read], rows_read=counts.T.ravel().astype(np.int32))
            expect_close(parts.sum(axis=1), self._each(_sums, *settings))

    def _inverse_rotation(self) -> None:
        shares = np.array([0.5, 1, -1, 0.25, 0.125, 0.125])[:, None]
        parts = mx.array((self._each(_sums, EFFORT, True)[:, None] * shares).astype(np.float32))
        unread = [products.zeros(np.float32)] * 2
        launch = self._shared.inverse_rotation(VECTORS, len(shares))
        (y,) = launch([parts, *self._common_inputs(EFFORT, True), *unread])
        expect_close(y, self._each(reference.bucket_mul, EFFORT, True))

    def _widen_planes(self) -> None:
        shared = self._shared
        wide = shared.widen(mx.array(shared.tables(1.0)), 2, 1, shared.buckets - 1)
        mx.eval(wide)
        steps, biases = (np.asarray(each).repeat(Fitted.size, axis=2) for each in wide[1:])
        weights = np.asarray(wide[0]).view(np.uint8) * steps + biases
        expected = np.zeros_like(weights)
        for expert in range(2):
            members = [case.matrices[expert] for case in self._cases]
            whole = np.hstack([_rotated(each, each.tensors["depths"]) for each in members])
            expected[expert, : shared.inputs] = whole[:, Fitted.size :]
        expect([mx.array(weights + 0)], weights=expected + 0)  # adding 0 drops a zero's sign
