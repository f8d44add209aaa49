"""What every format's matmul needs: stacked experts, chunks of a batch, and MLX's own kernels."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import mlx.core as mx
import numpy as np

TILE = 1024  # outputs per threadgroup, as in tile.h
GROUPS = 256  # threadgroups to aim for: a few for each core of the largest Apple GPU

# A long batch goes in chunks, which bounds the scratch memory and the time of one launch.
MAX_VECTORS = 256
MAX_WORK = 2**33  # vectors times weights
MAX_RESULTS = 2**26  # vectors times outputs

# Dequantizing a weight for MLX's matmul moves nine bytes, and the matmul has its arithmetic to do.
# Our kernels read a byte for each vector, so they are the cheaper for a few.
MATMUL_VECTORS = 16
DECODED_BYTES = 64 << 20  # of dense weights at a time
DECODED_STEP = 64  # outputs: whole buckets of every format

Result = tuple[mx.array, mx.array]


@cache
def zeros(dtype: type = np.uint32) -> mx.array:
    """Sends every vector to the first expert, and stands in for inputs that are not read."""
    return mx.array(np.zeros(MAX_VECTORS, dtype))


def stack(tensors: Sequence[np.ndarray], dtype: mx.Dtype, shape: Sequence[int]) -> mx.array:
    """Copy each expert's rows straight into one MLX buffer. `shape` may leave room after a row."""
    stacked = mx.zeros((len(tensors), *shape), dtype)
    mx.eval(stacked)
    for target, tensor in zip(np.asarray(stacked), tensors, strict=True):
        rows = tensor.reshape(len(tensor), -1)
        target.reshape(len(rows), -1).view(rows.dtype)[:, : rows.shape[1]] = rows
    return stacked


def vectors_per_launch(outputs: int, inputs: int) -> int:
    """The longest chunk of a batch, for a matrix of this shape."""
    return max(min(MAX_WORK // (outputs * inputs), MAX_RESULTS // outputs, MAX_VECTORS), 1)


def in_chunks(
    job: Callable[..., Sequence[mx.array]], most: int, x: mx.array, *others: mx.array | None
) -> Sequence[mx.array]:
    """`job(x, *others)` on `most` vectors at a time. It gives `y[T, out]` and `[members * T]`."""
    if len(x) <= most:
        return job(x, *others)
    cuts = [slice(at, at + most) for at in range(0, len(x), most)]
    chunks = [job(x[cut], *(a if a is None else a[cut] for a in others)) for cut in cuts]
    counts = [rows_read.reshape(-1, len(y)) for y, rows_read in chunks]
    return mx.concatenate([y for y, _ in chunks]), mx.concatenate(counts, axis=1).flatten()


def through_mlx(
    band: Callable[[mx.array, mx.array, int, dict[str, Any]], mx.array],
    starts: range,
    weights: mx.array,
    x: mx.array,
    experts: mx.array | None,
) -> mx.array:
    """A matmul of every row, on the matrix units that only MLX's own kernels reach.

    `band(x, weights, start, routing)` unpacks the outputs from `start`, and multiplies by them.
    With `experts`, of which each vector has the same number, `routing` is for MLX's `gather_mm`.
    """
    routing = {}
    if experts is not None:
        # A gathering kernel is a true matmul only on vectors that are sorted by expert.
        order = mx.argsort(experts)
        x = x[order // (experts.size // len(x)), None]
        routing = {"rhs_indices": experts[order], "sorted_indices": True}
    bands = [x]
    for start in starts:
        # Left free, MLX could unpack every band before it multiplies by the first.
        (due,) = mx.depends([weights], [bands[-1]])
        bands.append(band(x, due, start, routing))
    y = mx.concatenate(bands[1:], axis=-1)
    return y if experts is None else y.squeeze(1)[mx.argsort(order)]
