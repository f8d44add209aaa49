"""A fit's kernels. Each choice is judged by its loss, since rounding may settle a near tie."""

from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from effort.backends.metal import fitting
from effort.backends.metal.compare import expect, expect_close
from effort.errors import BackendError
from effort.formats import fitted
from effort.formats.grid import Grid
from effort.io.arrays import F32, U8
from effort.reference import fitting as reference
from effort.reference import groups

# Between them they take every branch of the kernel.
GRIDS = (
    Grid(0, 7, 128, 128, has_bias=True, bf16=True),
    Grid(-16, 15, 32, 32),
    Grid(0, 3, 16, 256, True, (0, 15)),
    Grid(-113, 112, 32, 256, False, (-32, 31), tuple(n * n - 113 for n in range(16))),
)
_OUTPUTS = 12
_LEAST_ALIKE = 0.75  # of the outputs, or of the buckets


def _block(columns: int, outputs: int) -> list[np.ndarray]:
    """Weights, what is carried to them, and feedback. Some scales are subnormal as fp16."""
    rng = np.random.default_rng(5)
    weights, carried = rng.standard_t(6, (2, columns, outputs)) * 0.02
    for each in (weights, carried):
        each[:, 1::5] *= 2.0**-8
        each[:, : outputs // 12] = 0
    feedback = rng.normal(0, 0.4 / columns**0.5, (columns, columns))
    return [each.astype(F32) for each in (weights, carried / 8, feedback)]


def _expect_coded(actual: Sequence[mx.array], expected: Sequence[np.ndarray], count: int) -> None:
    """Errors, bytes and losses, whose last axes run along `count` independent items."""

    def by_item(array: np.ndarray) -> np.ndarray:
        return array.reshape(-1, count, array.shape[-1] // count).swapaxes(0, 1).reshape(count, -1)

    mx.eval(actual)
    pairs = [(by_item(np.asarray(a)), by_item(e)) for a, e in zip(actual, expected, strict=True)]
    alike = np.all([(got == want).all(axis=1) for got, want in pairs[1:-1]], axis=0)
    if alike.mean() < _LEAST_ALIKE:
        raise BackendError(f"a coder gives the right bytes for {alike.sum()} of {count} items")
    for got, want in (pairs[0], pairs[-1]):
        expect_close(mx.array(got[alike]), want[alike], 1e-3)
    got, want = (losses.sum(axis=1) for losses in pairs[-1])
    expect_close(mx.array(got[:, None]), want[:, None], 0.25)


def check_groups(grid: Grid, columns: int = 256, has_feedback: bool = True) -> None:
    weights, carried, feedback = _block(columns, _OUTPUTS)
    costs = np.random.default_rng(6).random(columns, np.float32)
    given = mx.array(weights), mx.array(carried), mx.array(feedback) if has_feedback else None
    expected = groups.code_groups(grid, weights, carried, feedback if has_feedback else None, costs)
    expected[1][:, -1] &= 0x7F  # a block's minimum is not negative, but NumPy may give it as -0
    _expect_coded(fitting.code_groups(grid, *given, costs), expected, _OUTPUTS)


def _code_groups() -> None:
    for grid in GRIDS:
        check_groups(grid)
    check_groups(GRIDS[1], 288, has_feedback=False)


def _code_buckets() -> None:
    rng = np.random.default_rng(9)
    coupled = (rng.normal(0, 0.05, (_OUTPUTS, 64, 64)) + np.diag(0.3 + rng.random(64))).astype(F32)
    for columns, across in ((27, None), (3, None), (10, coupled)):
        weights, carried, feedback = _block(columns, 64 * _OUTPUTS)
        depths = np.arange(columns, dtype=U8) * 4 % 9
        actual = fitting.code_buckets(
            mx.array(weights), mx.array(carried), mx.array(feedback), depths, across
        )
        expected = reference.code_buckets(weights, carried, feedback, depths, across)
        _, codes, scales, _ = expected
        _expect_coded(actual, expected, _OUTPUTS)
        planes = fitted.pack(codes, scales, depths, gains=np.empty(0))["planes"]
        expect([fitting.pack_planes(mx.array(codes), depths)], planes=planes)


def _gather_bits() -> None:
    rng = np.random.default_rng(7)
    fields, sources = rng.integers(0, 256, (40, 68), U8), rng.integers(-320, 320, (21, 8))
    packed = fitting.gather_bits(mx.array(fields), sources)
    expect([packed], packed=groups.gather_bits(fields, sources))


def _factor_rows() -> None:
    rng = np.random.default_rng(8)
    for count, width in ((fitting.FACTOR_ROWS, 300), (5, 5)):
        x, added = rng.standard_normal((200, width), "f4"), rng.random(count, "f4") * 50
        rows = np.triu(x[:, :count].T @ x)
        actual = fitting.factor_rows(mx.array(rows), mx.array(added))
        for got, want in zip(actual, reference.factor_rows(rows, added), strict=True):
            expect_close(got, want)


CHECKS: dict[str, Callable[[], None]] = {
    "codeBuckets": _code_buckets,
    "codeGroups": _code_groups,
    "factorRows": _factor_rows,
    "gatherBits": _gather_bits,
}
