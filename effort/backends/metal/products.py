"""What every format's product needs: resident arrays, pieces of a batch, and MLX's own matmul."""

from collections.abc import Callable, Sequence
from functools import cache

import mlx.core as mx
import numpy as np

TILE = 1024  # outputs per threadgroup, as in tile.h
GROUPS = 256  # threadgroups to aim for: a few for each core of the largest Apple GPU

# A long batch goes in pieces, which bounds the scratch memory and the time of one launch.
MAX_VECTORS = 256
MAX_WORK = 2**33  # vectors times weights
MAX_RESULTS = 2**26  # vectors times outputs

# Decoding a weight for MLX's matmul moves nine bytes, and the matmul has its arithmetic to do. Our
# kernels read a byte for each vector, so they are the cheaper for a few.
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
    return max(min(MAX_WORK // (outputs * inputs), MAX_RESULTS // outputs, MAX_VECTORS), 1)


def in_pieces(
    job: Callable[[mx.array, mx.array | None], Sequence[mx.array]],
    x: mx.array,
    experts: mx.array | None,
    most: int,
) -> Sequence[mx.array]:
    """`job` on `most` vectors at a time. Each array that it returns has a row for each vector."""
    if len(x) <= most:
        return job(x, experts)
    cuts = [slice(at, at + most) for at in range(0, len(x), most)]
    pieces = [job(x[cut], None if experts is None else experts[cut]) for cut in cuts]
    return [mx.concatenate(list(arrays)) for arrays in zip(*pieces, strict=True)]


def through_matmul(
    decode: Callable[[mx.array, int, int], mx.array],
    weights: mx.array,
    outputs: int,
    x: mx.array,
    experts: mx.array | None,
) -> mx.array:
    """A product of every row, on the matrix units that only MLX's own kernels reach.

    `decode(weights, first, width)` gives some outputs as fp32 `[E, in, width]`.
    """
    if experts is None:
        weights = weights[:1]
    else:
        # gather_mm is a true matmul only on vectors that are sorted by expert.
        order = mx.argsort(experts)
        x, experts = x[order, None], mx.minimum(experts[order], len(weights) - 1)
    per_output = len(weights) * x.shape[-1] * mx.float32.size
    width = max(DECODED_BYTES // per_output // DECODED_STEP, 1) * DECODED_STEP
    pieces = [x]
    for first in range(0, outputs, width):
        # Left free, MLX could decode every piece before it multiplies by the first.
        (due,) = mx.depends([weights], [pieces[-1]])
        dense = decode(due, first, min(width, outputs - first))
        if experts is None:
            pieces.append(mx.matmul(x, dense.squeeze(0)))
        else:
            pieces.append(mx.gather_mm(x, dense, rhs_indices=experts, sorted_indices=True))
    y = mx.concatenate(pieces[1:], axis=-1)
    return y if experts is None else y.squeeze(1)[mx.argsort(order)]
