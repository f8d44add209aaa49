"""Matmuls that take the same input, as q, k and v do, and so share their launches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from effort.backends import Matmuls
from effort.backends.metal.kernel import ceil_div
from effort.backends.metal.products import Result
from effort.formats import MAX_WEIGHTS

MAX_MEMBERS = 3  # as in members.h
# MLX hands a kernel an input of fewer items in another address space, and one pointer serves all.
LEAST_INPUTS = 8


class Form(NamedTuple):
    """What the members of a launch must have in common."""

    sharing: Callable[[Any], Matmuls]
    bucket_size: int
    expert_count: int
    inputs: int
    rows: int = 0  # that are loaded, where the members may not differ in that


def checked(x: mx.array, experts: mx.array | None, inputs: int) -> tuple[mx.array, mx.array | None]:
    """Check the shapes, or a kernel would read past the end of an array."""
    if x.shape[1:] != (inputs,) or (experts is not None and experts.shape != x.shape[:1]):
        raise ValueError(f"expected x[T, {inputs}] and experts[T], got x{list(x.shape)}")
    return x.astype(mx.float32), None if experts is None else experts.astype(mx.uint32)


def of_three(values: Sequence[Any]) -> list[Any]:
    """A kernel always takes three members' arrays. The first stands in for any that is missing."""
    return [*values, *[values[0]] * (MAX_MEMBERS - len(values))]


def numbered(name: str, sizes: Sequence[int]) -> dict[str, Any]:
    """A size of each member, by the kernels' names for it, and 0 for those that are missing."""
    return {f"{name}{at}": size for at, size in enumerate([*sizes, 0, 0][:MAX_MEMBERS])}


class Shared:
    """One to three projections of one input: its members. A subclass has a format's launches."""

    def __init__(self, members: Sequence[Any]) -> None:
        form: Form = members[0].form
        self.inputs, self.expert_count = form.inputs, form.expert_count
        self.groups, self.outputs = members[0].groups, [each.outputs for each in members]

    def __call__(self, x: mx.array, experts: mx.array | None, effort: float) -> list[Result]:
        x, experts = checked(x, experts, self.inputs)
        if not len(x):
            return [(mx.zeros((0, n)), mx.zeros((0,), mx.int32)) for n in self.outputs]
        return self.results(x, experts, effort)

    def results(self, x: mx.array, experts: mx.array | None, effort: float) -> list[Result]:
        y, rows_read = self.run(x, experts, effort)
        if not (edges := list(itertools.accumulate(self.outputs[:-1]))):
            return [(y, rows_read)]
        counts = mx.split(rows_read, len(self.outputs))
        return list(zip(mx.split(y, edges, axis=1), counts, strict=True))

    def run(self, x: mx.array, experts: mx.array | None, effort: float) -> Sequence[mx.array]:
        """The members' results side by side, `[T, out]`, and the rows read, `[members * T]`."""
        raise NotImplementedError

    def tiles(self, size: int) -> int:
        return sum(ceil_div(outputs, size) for outputs in self.outputs)


def can_share(members: Sequence[Any]) -> bool:
    """Whether they fit one launch. Another back end's, which have no form, do not."""
    forms = {getattr(each, "form", None) for each in members}
    form = forms.pop()
    return (
        not forms
        and isinstance(form, Form)
        and len(members) <= MAX_MEMBERS
        and form.inputs >= LEAST_INPUTS
        and form.inputs * sum(each.outputs for each in members) <= MAX_WEIGHTS
    )
