"""A bucketed matrix in memory."""

from __future__ import annotations

import dataclasses

from effort.errors import EffortError
from effort.formats.base import Format
from effort.formats.registry import FORMATS
from effort.io.arrays import Spec, Tensors


@dataclasses.dataclass(frozen=True, eq=False)
class Matrix:
    """Its tensors may hold only the first ranks."""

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
                rows = min(max(matrix.ranks, 1), fmt.stored_ranks) * inputs
                spec = Spec(spec.dtype, (rows, *spec.shape[1:]))
            if part in tensors and (tensors[part].dtype, tensors[part].shape) != spec:
                raise EffortError(
                    f"{part} is {tensors[part].dtype} {list(tensors[part].shape)}, "
                    f"and {fmt.name} needs {spec.dtype} {list(spec.shape)}"
                )
        return matrix

    @property
    def ranks(self) -> int:
        return len(self.tensors[self.format.row_parts[0]]) // self.inputs

    def first_ranks(self, ranks: int) -> Matrix:
        cut = {part: self.tensors[part][: ranks * self.inputs] for part in self.format.row_parts}
        return dataclasses.replace(self, tensors=self.tensors | cut)
