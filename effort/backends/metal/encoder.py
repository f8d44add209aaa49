"""The Metal encoder: one graph of launches per matrix, evaluated once."""

import mmap

import mlx.core as mx
import numpy as np

from effort.backends.metal import stages
from effort.backends.metal.stages import Weights
from effort.backends.metal.table import KERNELS
from effort.errors import NonFiniteError
from effort.formats import MAX_WEIGHTS, Format
from effort.io.arrays import BF16, INFINITY, Allocate, Tensors, is_bf16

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
    """Its results are views of MLX's buffers, which MLX reuses once they are dropped."""

    def __init__(self, pipeline: str = "fused") -> None:
        self.pipeline = pipeline
        self.name = f"metal ({pipeline})"

    def encode(self, weights: np.ndarray, fmt: Format, allocate: Allocate = np.empty) -> Tensors:
        fmt.check_shape(*weights.shape)
        kernels = KERNELS[fmt]
        bits = _run(kernels.graph(upload(weights), fmt, self.pipeline))
        bits |= kernels.on_host(bits, fmt)
        return {
            name: bits[name].view(spec.dtype) for name, spec in fmt.specs(*weights.shape).items()
        }

    def to_half(self, weights: np.ndarray, allocate: Allocate = np.empty) -> np.ndarray:
        flat = weights.reshape(-1)
        most = MAX_WEIGHTS // 2  # an fp32 weight is two words, and MLX counts those in int32
        if 0 < flat.size <= most:
            halves, peaks = stages.to_half(upload(flat))
            bits = _run({"halves": halves, "peaks": peaks})["halves"]
            return bits.view(np.float16).reshape(weights.shape)
        result = allocate(flat.shape, np.dtype(np.float16))
        for start in range(0, flat.size, most):
            result[start : start + most] = self.to_half(flat[start : start + most])
        return result.reshape(weights.shape)
