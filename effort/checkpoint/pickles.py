"""Tensors in PyTorch's pickled files, read without running any code from them."""

from __future__ import annotations

import functools
import math
import pickle
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from effort.errors import EffortError
from effort.io import files
from effort.io.arrays import BF16, F16, F32, U8, Allocate, Shape, Spec
from effort.io.tensorfile import Digest, as_bytes

_TYPES = {
    "torch.bfloat16": BF16, "torch.float16": F16, "torch.float32": F32,
    "torch.float64": np.dtype("f8"), "torch.int32": np.dtype("i4"), "torch.int64": np.dtype("i8"),
}  # fmt: skip


def load(path: Path) -> Any:
    """Map the file. Its pages leave memory again when the result is dropped."""
    files.refuse_lfs_pointer(path)
    try:
        import torch
    except ImportError:
        raise EffortError(
            f"{path} is a PyTorch pickle: run `pip install torch` to read it"
        ) from None
    try:
        if not zipfile.is_zipfile(path):
            return _load_whole(path, path.stat().st_mtime_ns)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise EffortError(
            f"{path} holds more than tensors, and loading it could run code"
        ) from None
    except Exception:  # torch has no one error for a damaged file
        raise EffortError(f"{path} is cut short or damaged") from None


@functools.lru_cache(1)
def _load_whole(path: Path, version: int) -> Any:
    """The file format of PyTorch before 1.6 cannot be mapped, so one file stays in memory."""
    import torch

    return torch.load(path, map_location="cpu", weights_only=True)


@dataclass(frozen=True)
class Pickled:
    """The twin of `tensorfile.Stored`. `first` counts elements from the tensor's start."""

    path: Path
    key: str
    spec: Spec
    first: int = 0

    def rows(self, start: int, stop: int) -> Pickled:
        dtype, (count, *rest) = self.spec
        kept = Spec(dtype, (min(stop, count) - start, *rest))
        return replace(self, spec=kept, first=self.first + start * math.prod(rest))

    def reshaped(self, shape: Shape) -> Pickled:
        return replace(self, spec=Spec(self.spec.dtype, shape))

    def read(self, allocate: Allocate = np.empty, digest: Digest | None = None) -> np.ndarray:
        array = allocate(self.spec.shape, self.spec.dtype)
        flat = load(self.path)[self.key].detach().reshape(-1)[self.first :][: array.size]
        import torch

        as_bytes(array)[:] = flat.contiguous().view(torch.uint8).numpy()
        if digest is not None:
            digest.update(as_bytes(array).data)
        return array


def read_tensors(path: Path) -> dict[str, Pickled]:
    """Rarer types all show as bytes, which no weight may be."""
    state = load(path)
    import torch

    if not isinstance(state, dict) or not all(
        isinstance(key, str) and isinstance(value, torch.Tensor) and value.layout == torch.strided
        for key, value in state.items()
    ):
        raise EffortError(f"{path} is not a plain dictionary of tensors")
    return {
        key: Pickled(path, key, Spec(_TYPES.get(str(value.dtype), U8), tuple(value.shape)))
        for key, value in state.items()
    }
