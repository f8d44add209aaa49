"""A fit's kernels: coding with error feedback, packing, and the rows of an LDL factor."""

from __future__ import annotations

import functools

import mlx.core as mx
import numpy as np

from effort.backends.metal.kernel import LANES, THREADS, ceil_div, launch
from effort.formats import Fitted
from effort.formats.fitted import stored_order
from effort.formats.grid import MOST_COLUMNS, Grid

FACTOR_ROWS = 64  # that one launch takes
_BUCKET_COLUMNS = 128


def code_buckets(
    weights: mx.array,
    carried: mx.array,
    feedback: mx.array | None,
    depths: np.ndarray,
    across: np.ndarray | None = None,
) -> list[mx.array]:
    """As `reference.fitting.code_buckets`."""
    columns, buckets = len(weights), weights.shape[1] // Fitted.size
    assert columns <= _BUCKET_COLUMNS
    passed = mx.zeros((columns, columns)) if feedback is None else feedback.T
    outputs = [(weights.shape, mx.float32), (weights.shape, mx.uint8)]
    outputs += [((columns, buckets), mx.uint8), ((columns, buckets), mx.float32)]
    return launch(
        "codeBuckets",
        [
            weights,
            carried,
            passed,
            mx.array(depths),
            weights if across is None else mx.array(across),
        ],
        outputs,
        (buckets,),
        LANES,
        columns=columns,
        buckets=buckets,
        is_across=across is not None,
    )


def code_groups(
    grid: Grid, weights: mx.array, carried: mx.array, feedback: mx.array | None, costs: np.ndarray
) -> tuple[mx.array, mx.array, mx.array]:
    """As `reference.groups.code_groups`. Without feedback it takes any number of columns."""
    columns, outputs = weights.shape
    spans, fields = ceil_div(columns, MOST_COLUMNS), (columns // grid.block, grid.fields, outputs)
    assert feedback is None or spans == 1
    numbers = _numbers(grid)
    errors, coded, losses = launch(
        "codeGroups",
        [weights, carried, numbers if feedback is None else feedback.T, mx.array(costs), numbers],
        [(weights.shape, mx.float32), (fields, mx.uint8), ((spans, outputs), mx.float32)],
        (outputs, spans),
        LANES,
        columns=columns,
        outputs=outputs,
        group=grid.group,
        block=grid.block,
        pitch=0 if feedback is None else columns,
        has_bias=grid.has_bias,
        has_multiples=bool(grid.multiples),
        is_uneven=bool(grid.table),
        is_bf16=grid.bf16,
    )
    return errors, coded, losses.sum(axis=0)


@functools.cache
def _numbers(grid: Grid) -> mx.array:
    ends = grid.lowest, grid.highest, *(grid.multiples or (0, 0))
    return mx.array(np.array([*ends, *(grid.table or [0] * 16), *grid.trials.flat], np.float32))


def gather_bits(fields: mx.array, sources: np.ndarray) -> mx.array:
    """As `reference.groups.gather_bits`, for a multiple of 4 outputs."""
    size, words = len(sources), fields.shape[1] // 4
    given = fields.view(mx.uint32), mx.array(sources.astype(np.int32).view(np.uint32))
    groups = (ceil_div(size * words, THREADS),)
    (gathered,) = launch(
        "gatherBits", given, [((size, words), mx.uint32)], groups, bytes=size, words=words
    )
    return mx.contiguous(gathered.view(mx.uint8).T)


def pack_planes(codes: mx.array, depths: np.ndarray) -> mx.array:
    """The `planes` of `formats.fitted.pack`. A product gathers a word's four fields at its top."""
    fmt, parts = Fitted.of_depths(depths), []
    words = codes.view(mx.uint32)[mx.array(stored_order(depths))]
    for r in range(fmt.stored_ranks):
        _, rows, halves = fmt.rank(r)
        whole = (words[:rows] >> (6 - 2 * r) & 0x03030303) * 0x01041040 >> 24
        half = (words[rows : rows + halves] >> (7 - 2 * r) & 0x01010101) * 0x01020408 >> 24
        half = half[:, ::2] | half[:, 1::2] << 4
        parts += [each.astype(mx.uint8).flatten() for each in (whole, half)]
    return mx.concatenate(parts).reshape(fmt.bits, codes.shape[1] // 8)


def factor_rows(rows: mx.array, added: mx.array) -> list[mx.array]:
    """As `reference.fitting.factor_rows`, for up to `FACTOR_ROWS` rows."""
    count, width = rows.shape
    groups = (max(ceil_div(width - FACTOR_ROWS, THREADS - FACTOR_ROWS), 1),)
    outputs = [(rows.shape, mx.float32), ((count,), mx.float32)]
    return launch("factorRows", [rows, added], outputs, groups, count=count, width=width)
