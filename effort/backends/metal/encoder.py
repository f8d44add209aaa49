"""The Metal encoder: one graph of launches a matrix, evaluated once."""

from __future__ import annotations

import mmap
from typing import TYPE_CHECKING

import mlx.core as mx
import numpy as np

from effort.backends.metal import stages
from effort.backends.metal.stages import Weights
from effort.errors import NonFiniteError
from effort.formats import MAX_WEIGHTS, Q8, Format
from effort.io.arrays import BF16, INFINITY, Tensors, is_bf16

if TYPE_CHECKING:
    from effort.io.arrays import Allocate

# MLX keeps freed buffers, up to most of the machine's memory. This much lets one matrix reuse
# those of the last.
CACHE_BYTES = 384 << 20


def upload(weights: np.ndarray) -> Weights:
    """Weights for the kernels. Metal reads whole, writable pages in place; the rest is copied."""
    words = weights.reshape(-1, weights.shape[-1]).view(np.uint16)
    whole_pages = words.ctypes.data % mmap.PAGESIZE == 0 and words.nbytes % mmap.PAGESIZE == 0
    array = mx.asarray(words) if whole_pages and words.flags.writeable else mx.array(words)
    source = stages.SOURCE_TYPES.index(BF16 if is_bf16(weights) else weights.dtype)
    return Weights(array, weights.shape, source)


def graph(weights: Weights, fmt: Format, pipeline: str) -> dict[str, mx.array]:
    """The launches for one matrix: its tensors' bits, and the `peaks` for the finite check."""
    if pipeline == "fused":
        rows, means, peaks = stages.rank_buckets(weights, fmt.size)
    else:
        halves, peaks = stages.to_half(weights)
        values, indices = stages.sort_abs(*stages.prepare_vals_idxs(halves))
        rows = stages.bucketize(stages.pre_bucketize(values, indices, fmt.size))
        means = stages.make_stats(rows, fmt.size)
    tensors = _quantize(rows, means, fmt, pipeline) if isinstance(fmt, Q8) else [rows, means]
    named = dict(zip(("buckets", "bucket.stats", "outliers"), tensors, strict=False))
    return {**named, "probes": stages.get_probes(weights), "peaks": peaks}


def _quantize(rows: mx.array, means: mx.array, fmt: Q8, pipeline: str) -> list[mx.array]:
    pairs = fmt.outlier_count(rows.shape[1] * fmt.size)
    if fmt.ranges == "slice":
        ranges, columns = stages.slice_ranges(rows, stages.find_percentile(rows), pairs)
    elif pipeline == "fused":
        return stages.quantize_rows(rows, means, pairs)
    else:
        ranges, columns = stages.row_ranges(rows, pairs)
    return stages.extract(rows, means, ranges, columns, nearest=fmt.ranges == "row")


def _run(arrays: dict[str, mx.array]) -> Tensors:
    """Evaluate, and give views of the GPU's buffers: memory is unified, so nothing is copied."""
    if mx.get_cache_memory() > CACHE_BYTES:
        mx.clear_cache()
    mx.eval(arrays)
    # A command buffer's handlers hold its inputs. Were they the last to let go of the caller's
    # pages, a thread of Metal's would have to take the GIL.
    mx.synchronize()
    views = {name: np.asarray(array) for name, array in arrays.items()}
    if views.pop("peaks").max() >= INFINITY:
        raise NonFiniteError
    return views


class MetalEncoder:
    """Results live in MLX's buffers, which it reuses once they are dropped: none is allocated."""

    def __init__(self, pipeline: str = "fused") -> None:
        self.pipeline = pipeline
        self.name = f"metal ({pipeline})"

    def encode(self, weights: np.ndarray, fmt: Format, allocate: Allocate = np.empty) -> Tensors:
        fmt.check_shape(*weights.shape)
        uploaded = upload(weights)
        bits = _run(graph(uploaded, fmt, self.pipeline))
        specs = fmt.specs(*weights.shape)
        if "sliceStats" in specs:
            firsts = bits["bucket.stats"][:: weights.shape[1], :2]
            bits["sliceStats"] = firsts.view(np.float16).astype(np.float32)
        # The cut drops the unused pair that stands in for no outliers.
        return {
            name: bits[name].view(spec.dtype)[..., : spec.shape[-1]] for name, spec in specs.items()
        }

    def to_half(self, weights: np.ndarray, allocate: Allocate = np.empty) -> np.ndarray:
        flat = weights.reshape(-1)
        most = MAX_WEIGHTS // 2  # an fp32 weight is two words, and MLX counts those in int32
        if 0 < flat.size <= most:
            uploaded = upload(flat)
            halves, peaks = stages.to_half(uploaded)
            bits = _run({"halves": halves, "peaks": peaks})["halves"]
            return bits.view(np.float16).reshape(weights.shape)
        result = allocate(flat.shape, np.dtype(np.float16))
        for start in range(0, flat.size, most):
            result[start : start + most] = self.to_half(flat[start : start + most])
        return result.reshape(weights.shape)
