"""Products that take the same input, as q, k and v do, and so share their launches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import mlx.core as mx

from effort.backends import Products
from effort.backends.metal import products
from effort.backends.metal.kernel import ceil_div
from effort.backends.metal.products import TILE, Result
from effort.formats import MAX_WEIGHTS, selection

MAX_MEMBERS = 3  # as in members.h
# MLX hands a kernel an input of fewer items in another address space, and one pointer serves all.
LEAST_INPUTS = 8


class Form(NamedTuple):
    """What the members of a launch must have in common."""

    sharing: Callable[[Any], Products]
    all_ranks: int
    expert_count: int
    ranks: int
    inputs: int

    @property
    def rows(self) -> int:
        return self.ranks * self.inputs


Member = TypeVar("Member", bound=Any)  # has `form`, `outputs` and `every_row`


def checked(x: mx.array, experts: mx.array | None, inputs: int) -> tuple[mx.array, mx.array | None]:
    """A kernel would read past the end of either."""
    if x.shape[1:] != (inputs,) or (experts is not None and experts.shape != x.shape[:1]):
        raise ValueError(f"expected x[T, {inputs}] and experts[T], got x{list(x.shape)}")
    return x.astype(mx.float32), None if experts is None else experts.astype(mx.uint32)


class Shared(Generic[Member]):
    """One to three resident projections. A subclass has a format's launches."""

    def __init__(self, members: Sequence[Member]) -> None:
        self.members, self.form = members, members[0].form
        self.outputs = [each.outputs for each in members]
        self.tiles = sum(ceil_div(outputs, TILE) for outputs in self.outputs)

    def three(self, *fields: str) -> list[mx.array]:
        """A kernel always takes three members' arrays. The first stands in for any missing."""
        padded = [*self.members, *[self.members[0]] * (MAX_MEMBERS - len(self.members))]
        return [getattr(each, field) for field in fields for each in padded]

    def numbered(self, field: str) -> dict[str, Any]:
        """A size of each member, by the kernels' names for it, and 0 for those that are missing."""
        values = [*(getattr(each, field) for each in self.members), 0, 0][:MAX_MEMBERS]
        return {f"{field}{at}": value for at, value in enumerate(values)}

    def __call__(self, x: mx.array, experts: mx.array | None, effort: float) -> list[Result]:
        form = self.form
        wanted = selection.rows_wanted(effort, form.all_ranks * form.inputs)
        x, experts = checked(x, experts, form.inputs)
        if not len(x):
            return [(mx.zeros((0, n)), mx.zeros((0,), mx.int32)) for n in self.outputs]
        enough = products.MATMUL_VECTORS * (1 if experts is None else form.expert_count)
        if wanted >= form.rows and len(x) >= enough:
            rows_read = mx.full(len(x), form.rows, mx.int32)
            return [(each.every_row(x, experts), rows_read) for each in self.members]
        return self.chosen_rows(x, experts, wanted)

    def chosen_rows(self, x: mx.array, experts: mx.array | None, wanted: int) -> list[Result]:
        most = products.vectors_per_launch(sum(self.outputs), self.form.inputs)
        y, *rows_read = products.in_pieces(partial(self._piece, wanted), x, experts, most)
        edges = list(itertools.accumulate(self.outputs[:-1]))
        return list(zip(mx.split(y, edges, axis=1) if edges else [y], rows_read, strict=True))

    def _piece(self, wanted: int, x: mx.array, experts: mx.array | None) -> list[mx.array]:
        y, rows_read = self.launches(x, products.zeros() if experts is None else experts, wanted)
        count = len(self.members)
        return [y, *(mx.split(rows_read, count) if count > 1 else [rows_read])]

    def launches(self, x: mx.array, experts: mx.array, wanted: int) -> Sequence[mx.array]:
        """The members' outputs side by side, and their counts of rows read, `[members * T]`."""
        raise NotImplementedError


def can_share(members: Sequence[Any]) -> bool:
    """Some of the members may be another back end's products, which have no form."""
    forms = {getattr(each, "form", None) for each in members}
    form = forms.pop()
    return (
        not forms
        and isinstance(form, Form)
        and len(members) <= MAX_MEMBERS
        and form.inputs >= LEAST_INPUTS
        and form.inputs * sum(each.outputs for each in members) <= MAX_WEIGHTS
    )
