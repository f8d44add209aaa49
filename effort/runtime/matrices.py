"""One matrix at a time, for programs that want the matmul and not a model."""

from functools import cache

import mlx.core as mx
import numpy as np

from effort import store
from effort.backends import Multiplier, choose_multiplier
from effort.errors import EffortError
from effort.formats import Matrix, selection
from effort.formats.base import check_count
from effort.formats.registry import most_ranks
from effort.io.arrays import Tensors
from effort.io.folders import PathLike
from effort.io.terminal import warn


def check_ranks(ranks: int | None) -> None:
    if ranks is not None:
        check_count(ranks, 1, most_ranks(), "ranks")


def load_matrix(path: PathLike, name: str, ranks: int | None = None) -> Matrix:
    """A bucket folder's matrix by its stored name, such as `layers.0.attention.wq`."""
    check_ranks(ranks)
    opened = store.open_store(path, small_files=False)
    for slot in opened.formats:
        if slot.name == name:
            return opened.matrix(slot, ranks)
    raise EffortError(f"{opened.index_path} has no matrix named {name}")


@cache
def _multiplier(backend: str) -> Multiplier:
    """Cached, because Metal's tests itself before its first matmul in each format."""
    return choose_multiplier(backend, warn)


def bucket_mul(
    matrix: Matrix | Tensors, x: np.ndarray, effort: float = 1.0, *, backend: str = "auto"
) -> np.ndarray:
    """`W @ x` in fp32 for each vector of `x[..., in]`, from the share `effort` of the rows."""
    selection.check_effort(effort)
    if not isinstance(matrix, Matrix):
        matrix = Matrix.whole(matrix)
    x = np.asarray(x, np.float32)
    if x.shape[-1:] != (matrix.inputs,) or not x.size:
        raise EffortError(
            f"x has shape {list(x.shape)}, and the matrix takes {matrix.inputs} inputs"
        )
    product = _multiplier(backend).place([matrix])
    y, _ = product(mx.array(x.reshape(-1, matrix.inputs)), None, effort)
    return np.array(y).reshape(*x.shape[:-1], matrix.outputs)
