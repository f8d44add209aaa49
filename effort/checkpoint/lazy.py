"""Lazy tensors: a checkpoint's tensors, sliced, stacked, transposed or scaled on reading.

mlx-lm's `sanitize` methods run on these in place of real arrays. Nothing is read until a result
is, and then only what it needs: one expert of a stack costs one expert's memory.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from effort.io.arrays import F32, Allocate, Shape, Spec, to_float32
from effort.io.tensorfile import Digest, as_bytes

if TYPE_CHECKING:
    from effort.checkpoint.pickles import Pickled
    from effort.checkpoint.quantized.tensor import Quantized
    from effort.io.tensorfile import Stored


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """An array that is `stored`, or that `compute` makes from `inputs` when it is read.

    `cut` gives some of its rows without making the rest.
    """

    spec: Spec
    inputs: tuple[LazyTensor, ...] = ()
    compute: Callable[..., np.ndarray] = np.asarray
    cut: Callable[[int, int], LazyTensor] | None = None
    stored: Stored | Pickled | Quantized | None = None
    origin: str | None = None  # the stored tensor's name

    __array_ufunc__ = None  # NumPy leaves `array * lazy` to this class

    @staticmethod
    def of(
        tensor: Stored | Pickled | Quantized | LazyTensor, origin: str | None = None
    ) -> LazyTensor:
        if isinstance(tensor, LazyTensor):
            return replace(tensor, origin=origin) if origin else tensor

        def cut(start: int, stop: int) -> LazyTensor:
            return LazyTensor.of(tensor.rows(start, stop), origin)

        return LazyTensor(tensor.spec, cut=cut, stored=tensor, origin=origin)

    def sources(self) -> list[Stored | Pickled | Quantized]:
        return [self.stored] if self.stored else [s for x in self.inputs for s in x.sources()]

    def origins(self) -> list[str]:
        return [self.origin] if self.origin else [o for x in self.inputs for o in x.origins()]

    def read(self, allocate: Allocate = np.empty, digest: Digest | None = None) -> np.ndarray:
        if self.stored:
            return self.stored.read(allocate, digest)
        array = allocate(self.shape, self.spec.dtype)
        array[...] = self.compute(*(x.read() for x in self.inputs))
        if digest is not None:
            digest.update(as_bytes(array).data)
        return array

    def rows(self, start: int, stop: int) -> LazyTensor:
        stop = min(stop, self.shape[0])
        if (start, stop) == (0, self.shape[0]):
            return self
        return self.cut(start, stop) if self.cut else self._view(lambda x: x[start:stop], False)

    def _view(self, change: Callable[[np.ndarray], np.ndarray], by_row: bool) -> LazyTensor:
        """`by_row`: each row of the result comes from the same row here."""
        shape = change(np.broadcast_to(0, self.shape)).shape
        cut = (lambda a, b: self.rows(a, b)._view(change, True)) if by_row else None
        return LazyTensor(Spec(self.spec.dtype, shape), (self,), change, cut)

    def as_float32(self) -> LazyTensor:
        return self if self.spec.dtype == F32 else _arithmetic(np.asarray, self)

    # From here on, what `mx.array` offers.

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> Any:
        """For a constant to be cast to before it meets this array: arithmetic here is fp32."""
        import mlx.core as mx

        return mx.float32

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, index: Any) -> LazyTensor:
        index = index if isinstance(index, tuple) else (index,)
        first, rest = index[0], index[1:]
        if not all(i is None or i is ... or isinstance(i, int | slice) for i in index):
            raise TypeError("only slices can be taken from a tensor")
        if isinstance(first, int):
            row = range(self.shape[0])[first]
            one = self.rows(row, row + 1).reshape(self.shape[1:])
            return one[rest] if rest else one
        if isinstance(first, slice) and first.step in (None, 1):
            kept, across = self.rows(*first.indices(self.shape[0])[:2]), (slice(None), *rest)
            return kept._view(lambda x: x[across], True) if rest else kept
        by_row = first is ... and sum(i is not None for i in rest) < self.ndim
        return self._view(lambda x: x[index], by_row)

    def reshape(self, *shape: Any) -> LazyTensor:
        shape = np.broadcast_to(0, self.shape).reshape(*shape).shape
        if self.stored:
            return LazyTensor.of(self.stored.reshaped(shape), self.origin)
        if self.compute is _with_axis and shape == self.inputs[0].shape:
            return self.inputs[0]
        if shape[:1] == self.shape[:1] and shape:
            return self._view(lambda x: x.reshape(len(x), *shape[1:]), True)
        return self._view(lambda x: x.reshape(shape), False)

    reshaped = reshape

    def transpose(self, *axes: Any) -> LazyTensor:
        order = np.ravel(axes or range(self.ndim)[::-1]) % self.ndim
        return self._view(lambda x: x.transpose(order), order[0] == 0)

    @property
    def T(self) -> LazyTensor:
        return self.transpose()

    def swapaxes(self, one: int, other: int) -> LazyTensor:
        order = list(range(self.ndim))
        order[one], order[other] = order[other], order[one]
        return self.transpose(order)

    def moveaxis(self, source: int, destination: int) -> LazyTensor:
        order = list(range(self.ndim))
        order.insert(destination % self.ndim, order.pop(source))
        return self.transpose(order)

    def squeeze(self, axis: Any = None) -> LazyTensor:
        return self.reshape(np.broadcast_to(0, self.shape).squeeze(axis).shape)

    def flatten(self, start_axis: int = 0, end_axis: int = -1) -> LazyTensor:
        return self.reshape(*self.shape[:start_axis], -1, *self.shape[end_axis % self.ndim + 1 :])

    def split(self, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[LazyTensor]:
        length, cuts = self.shape[axis], indices_or_sections
        if isinstance(cuts, int):
            if length % cuts:
                raise ValueError(f"{length} rows do not split into {cuts} equal parts")
            cuts = range(length // cuts, length, length // cuts)
        before = (slice(None),) * (axis % self.ndim)
        return [self[*before, a:b] for a, b in itertools.pairwise([0, *cuts, length])]

    def astype(self, dtype: object) -> LazyTensor:
        """Each slot gets its type when it is stored, so nothing is rounded on the way."""
        return self

    def contiguous(self) -> LazyTensor:
        return self

    def norm(self, **options: Any) -> LazyTensor:
        shape = np.broadcast_to(0, self.shape).any(**options).shape
        whole = self.as_float32()
        return LazyTensor(Spec(F32, shape), (whole,), lambda x: np.linalg.norm(x, **options))

    def __add__(self, other: Any) -> LazyTensor:
        return _arithmetic(np.add, self, other)

    def __sub__(self, other: Any) -> LazyTensor:
        return _arithmetic(np.subtract, self, other)

    def __mul__(self, other: Any) -> LazyTensor:
        return _arithmetic(np.multiply, self, other)

    def __truediv__(self, other: Any) -> LazyTensor:
        return _arithmetic(np.divide, self, other)

    __radd__, __rmul__ = __add__, __mul__


def _with_axis(x: np.ndarray) -> np.ndarray:
    return x[None]


def _arithmetic(operation: Callable[..., np.ndarray], *operands: Any) -> LazyTensor:
    inputs = tuple(x if isinstance(x, LazyTensor) else _constant(x) for x in operands)
    shape = np.broadcast_shapes(*(x.shape for x in inputs))

    def cut(start: int, stop: int) -> LazyTensor:
        parts = (
            x.rows(start, stop) if x.ndim == len(shape) and x.shape[0] > 1 else x for x in inputs
        )
        return _arithmetic(operation, *parts)

    return LazyTensor(Spec(F32, shape), inputs, lambda *x: operation(*map(to_float32, x)), cut)


def _constant(value: Any) -> LazyTensor:
    array = np.array(value, F32)
    return LazyTensor(Spec(F32, array.shape), (), lambda: array)


def concatenate(arrays: Sequence[LazyTensor], axis: int = 0) -> LazyTensor:
    parts = tuple(arrays)
    if len({part.spec.dtype for part in parts}) > 1:
        parts = tuple(part.as_float32() for part in parts)
    axis %= parts[0].ndim
    before, after = parts[0].shape[:axis], parts[0].shape[axis + 1 :]
    if any((part.shape[:axis], part.shape[axis + 1 :]) != (before, after) for part in parts):
        raise ValueError(f"tensors of the shapes {sorted({p.shape for p in parts})} do not join")
    ends = list(itertools.accumulate(part.shape[axis] for part in parts))

    def cut(start: int, stop: int) -> LazyTensor:
        if axis:
            return concatenate([part.rows(start, stop) for part in parts], axis)
        spans = zip(parts, [0, *ends], ends, strict=False)
        return concatenate(
            [x.rows(max(start - a, 0), stop - a) for x, a, b in spans if a < stop and start < b]
        )

    spec = Spec(parts[0].spec.dtype, (*before, ends[-1], *after))
    return (
        LazyTensor(spec, parts, lambda *x: np.concatenate(x, axis), cut) if parts[1:] else parts[0]
    )


def stack(arrays: Sequence[LazyTensor], axis: int = 0) -> LazyTensor:
    raised = [LazyTensor(Spec(x.spec.dtype, (1, *x.shape)), (x,), _with_axis) for x in arrays]
    return concatenate(raised).moveaxis(0, axis) if axis else concatenate(raised)
