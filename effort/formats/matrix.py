"""A bucketed matrix in memory."""

from __future__ import annotations

import dataclasses

from effort.errors import EffortError
from effort.formats.base import Format
from effort.formats.planes import Columns, Rotated
from effort.formats.registry import FORMATS
from effort.io.arrays import Spec, Tensors


@dataclasses.dataclass(frozen=True, eq=False)
class Matrix:
    """A quantized `[outputs, inputs]` matrix. Its tensors may hold only the first ranks."""

    format: Format
    outputs: int
    inputs: int
    tensors: Tensors

    @classmethod
    def whole(cls, tensors: Tensors) -> Matrix:
        """The matrix that a bare dict of tensors holds, checked because kernels trust shapes."""
        found = next(filter(None, (kind.recognize(tensors) for kind in FORMATS.values())), None)
        if found is None:
            listed = ", ".join(f"{name} ({tensor.dtype})" for name, tensor in tensors.items())
            raise EffortError(f"no format has these tensors: {listed:.200}")
        fmt, outputs, inputs = found
        fmt.check_shape(outputs, inputs)
        matrix = cls(fmt, outputs, inputs, tensors)
        for part, spec in fmt.specs(outputs, inputs).items():
            if part in fmt.row_parts:
                rows = fmt.prefix_length(max(matrix.ranks, 1), inputs)
                spec = Spec(spec.dtype, (rows, *spec.shape[1:]))
            if part in tensors and (tensors[part].dtype, tensors[part].shape) != spec:
                raise EffortError(
                    f"{part} is {tensors[part].dtype} {list(tensors[part].shape)}, "
                    f"and {fmt.name} needs {spec.dtype} {list(spec.shape)}"
                )
        return matrix

    @property
    def ranks(self) -> int:
        return self.format.loaded_ranks(self.tensors, self.inputs)

    @property
    def all_rows(self) -> int:
        """The rows of all ranks, loaded or not. An effort is a share of these."""
        return self.format.all_rows(self.inputs)

    @property
    def loaded_rows(self) -> int:
        """The most rows that a matvec can read."""
        return len(self.tensors[self.format.row_parts[0]])

    @property
    def rotated(self) -> Rotated:
        """Its format, where the caller knows that it is Planes or Fitted."""
        assert isinstance(self.format, Rotated)
        return self.format

    @property
    def columns(self) -> Columns:
        return self.rotated.stored(self.tensors)

    def band(self, start: int, stop: int) -> Matrix | None:
        """The outputs from `start`, a bucket's edge, to `stop`, if the format can part them."""
        stop = min(stop, self.outputs)
        tensors = self.format.band(self.tensors, start, stop)
        return None if tensors is None else Matrix(self.format, stop - start, self.inputs, tensors)

    def first_ranks(self, ranks: int) -> Matrix:
        length = self.format.prefix_length(min(ranks, self.format.all_ranks), self.inputs)
        cut = {part: self.tensors[part][:length] for part in self.format.row_parts}
        return dataclasses.replace(self, tensors=self.tensors | cut)
