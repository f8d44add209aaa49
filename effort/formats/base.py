"""The base class of the bucket formats."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from effort.errors import EffortError
from effort.io.arrays import Spec, Tensors

MAX_INPUTS = 131_072
MAX_WEIGHTS = 2**31 - 1  # MLX counts elements and threads in int32


class Described(NamedTuple):
    """A matrix's format and true shape."""

    format: Format
    outputs: int
    inputs: int


@dataclasses.dataclass(frozen=True)
class Format:
    """A way to store a matrix as rows: each input's column, in ranks of falling importance.

    A subclass's fields are its settings, which the index records.
    """

    name: ClassVar[str]
    version: ClassVar[int]  # of the files that hold it: an older reader refuses them
    # Raised whenever the same weights and settings would give other bytes, so that a resumed
    # conversion never mixes two encoders.
    revision: ClassVar[int]
    size: ClassVar[int]  # weights in a bucket
    all_ranks: ClassVar[int]  # an effort is a share of these, however many are stored or loaded
    row_parts: ClassVar[tuple[str, ...]]  # the tensors that hold the rows, rank after rank
    max_outputs: ClassVar[int] = MAX_WEIGHTS
    core_by_default: ClassVar[bool] = False  # whether dense attention copies are stored too
    any_family: ClassVar[bool] = False  # whether it takes every shape that a model may have
    calibrated: ClassVar[bool] = False  # whether it takes a fit to make, and not the weights alone

    # A format that also stores the output head spares it, since the head is more sensitive.
    head_effort_bonus: ClassVar[float] = 0.0

    @property
    def stored_ranks(self) -> int:
        return self.all_ranks

    def prefix_length(self, ranks: int, inputs: int) -> int:
        """How long each of `row_parts` is when it holds only the first `ranks`."""
        return ranks * inputs

    def loaded_ranks(self, tensors: Tensors, inputs: int) -> int:
        length = len(tensors[self.row_parts[0]])
        counts = range(1, self.stored_ranks + 1)
        return sum(self.prefix_length(ranks, inputs) <= length for ranks in counts)

    def with_ranks(self, ranks: int) -> Format | None:
        """The format of a file that stores only the first `ranks`, if one can."""
        return None

    def stored_with_ranks(self, tensors: Tensors, ranks: int) -> Tensors:
        """The tensors of that file, from those of the first `ranks` as they are loaded."""
        return tensors

    def all_rows(self, inputs: int) -> int:
        """The summed sizes of every rank's rows, loaded or not. An effort is a share of it."""
        return self.all_ranks * inputs

    def row_sizes(self, tensors: Tensors, ranks: int, inputs: int) -> np.ndarray:
        """`[ranks, in]`: what each column's row counts for, or 0 where it has none."""
        return np.ones((ranks, inputs), np.int64)

    def settings(self) -> dict[str, Any]:
        """The choices that change the bytes."""
        return {"format": self.name, **dataclasses.asdict(self)}

    def specs(self, outputs: int, inputs: int) -> dict[str, Spec]:
        """The tensors of an `[outputs, inputs]` matrix, in the order they are stored."""
        raise NotImplementedError

    @classmethod
    def recognize(cls, tensors: Mapping[str, np.ndarray]) -> Described | None:
        """What a bare dict of this format's tensors holds. None for any other format's."""
        return None

    def check_shape(self, outputs: int, inputs: int, tensor: str = "the matrix") -> None:
        if need := self._unmet_need(outputs, inputs):
            raise EffortError(f"{tensor} is {outputs} x {inputs}, and {self.name} needs {need}")

    def _unmet_need(self, outputs: int, inputs: int) -> str | None:
        if not 0 < outputs <= self.max_outputs:
            return f"1 to {self.max_outputs} rows"
        if not 0 < inputs <= MAX_INPUTS:
            return f"1 to {MAX_INPUTS} columns"
        if (outputs + -outputs % self.size) * inputs > MAX_WEIGHTS:
            return f"at most {MAX_WEIGHTS} weights in a matrix"
        return None

    def check_tensors(self, tensors: Tensors, name: str = "the matrix") -> None:
        """Refuse values that would lead a kernel outside the tensors."""

    def bytes_read(self, tensors: Tensors) -> tuple[int, int]:
        """The bytes that a matvec reads for each row of size 1, and whichever rows it chooses."""
        per_row = sum(tensors[part].itemsize * tensors[part].shape[1] for part in self.row_parts)
        return per_row, sum(t.nbytes for part, t in tensors.items() if part not in self.row_parts)

    def cost_of_ranks(self, ranks: int) -> str | None:
        """What running with only so many ranks does to the answers, as a clause."""
        return None

    def estimated_loss(self, tensors: Tensors, squared_weights: float) -> float:
        """The sum of the squared errors of decoding, judged without the source."""
        raise EffortError(f"the error of {self.name} cannot be estimated: name the source")

    def magnitude_by_rank(self, tensors: Tensors, inputs: int) -> np.ndarray:
        """The mean size of what each rank adds to the weights that it touches."""
        raise EffortError(f"{self.name} does not record the size of its ranks")

    def for_head(self) -> Format | None:
        """The format of the output head, or None to leave it dense.

        A head is tall, so it is encoded in bands of outputs: see `join` and `finish`.
        """
        return None

    def head_ranks(self, ranks: int) -> int:
        """How many ranks the head keeps when the layers keep `ranks`."""
        return ranks

    def band(self, tensors: Tensors, start: int, stop: int) -> Tensors | None:
        """The tensors of some outputs, from a bucket's edge. None if they cannot stand alone."""
        return None

    def join(self, whole: Tensors, band: Tensors, first_output: int) -> None:
        """Copy in the tensors of a band of outputs that starts on a bucket's edge."""
        raise NotImplementedError

    def finish(self, whole: Tensors) -> None:
        """Fill in the tensors that depend on every band."""


def check_count(value: object, least: int, most: int, what: str) -> int:
    """`True` and `2.0` equal whole numbers, but an index would record them as something else."""
    whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not (whole and least <= value <= most):  # type: ignore[operator]
        raise EffortError(
            f"{what} must be a whole number from {least} to {most}, not {value!r:.40}"
        )
    return int(value)  # type: ignore[call-overload]
