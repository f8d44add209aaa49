"""Planes matrices, ready to multiply."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from effort.backends.cpu.planes import reply, straight
from effort.backends.cpu.planes.bits import BUCKET
from effort.backends.cpu.planes.choose import Selection, choose
from effort.backends.cpu.planes.decode import output_factors
from effort.backends.cpu.planes.layout import NORMS_PADDING, Layout
from effort.backends.cpu.pool import Phase
from effort.backends.cpu.product import BRIEF_TOKENS, Operands, PhasedResident, strided
from effort.backends.cpu.workspace import Workspace
from effort.formats import Matrix

_LEAST_COLUMNS = 128  # worth a task
_CHOOSING_SPANS = 256  # tiles times vectors that choose their rows at a time: it bounds the scratch


class PlanesResident(PhasedResident):
    def __init__(self, work: Workspace, matrices: Sequence[Matrix]) -> None:
        super().__init__(work, matrices)
        layout = self._layout = Layout.of(matrices[0])
        self.padded_outputs = layout.tiles * layout.buckets * BUCKET
        self._shape, self._records = np.array(layout, np.int64), layout.arrange(matrices)
        self._factors = np.stack([output_factors(m, self.padded_outputs) for m in matrices])
        self._norms = np.stack([np.pad(m.tensors["norms"], (0, NORMS_PADDING)) for m in matrices])
        self._inverse_norms = np.zeros_like(self._norms)
        np.divide(1, self._norms, out=self._inverse_norms, where=self._norms > 0)

    def phases(self, given: Operands, reads_all: bool) -> list[Phase]:
        if reads_all:
            return self._straight(given)
        step = max(_CHOOSING_SPANS // self._layout.tiles // given.per_token, 1) * given.per_token
        starts = range(0, given.vectors, step)
        return [phase for start in starts for phase in self._chosen(given, start, start + step)]

    def _parts(self, given: Operands) -> int:
        most = max(self.inputs // _LEAST_COLUMNS, 1) if given.brief else 1
        return min(self.parts(given, self._layout.tiles), most)

    def _chosen(self, given: Operands, start: int, stop: int) -> list[Phase]:
        layout, scratch, parts = self._layout, self.work.scratch, self._parts(given)
        x, y = (*strided(given.x[start // given.sharing :]), given.sharing), given.y[start:stop]
        experts, vectors, counts = given.assignment[0, start:], len(y), given.rows_read[start:]
        spans, runs = layout.tiles * vectors, -(-layout.buckets // reply.FINISH_BUCKETS)
        choices = scratch(("choices", given.lane), vectors * Selection.length(self.inputs), "i4")
        sums = scratch(("sums", given.lane), spans * parts * reply.SUMS, "f4")
        chosen = choose(self._shape, self._norms, experts, *x, given.effort, choices, counts)
        shared = experts, vectors, parts, sums
        added = reply.add_rows(self._shape, self._records, *x, choices, *shared)
        finished = reply.finish(self._shape, self._factors, *shared, *strided(y))
        return [[(chosen, vectors)], [(added, spans * parts)], [(finished, spans * runs)]]

    def _straight(self, given: Operands) -> list[Phase]:
        layout, scratch, vectors = self._layout, self.work.scratch, given.vectors
        depth = straight.REPLY_DEPTH if given.brief else straight.PROMPT_DEPTH
        groups, each = -(-self.inputs // depth), 1 if given.brief else BRIEF_TOKENS
        packed = (
            scratch(("packed", given.lane), groups * vectors * depth, "i2"),
            scratch(("units", given.lane), groups * vectors, "f4"),
        )
        assigned, x, y = (given.assignment, vectors), strided(given.x), strided(given.y)
        packing = straight.pack(
            self._shape, self._norms, *assigned, *x, given.sharing, each, *packed, given.rows_read,
            depth=depth,
        )  # fmt: skip
        first = [(packing, -(-vectors // each))]
        weights = self._shape, self._records, self._inverse_norms
        spans = self.segments(given) * layout.tiles
        if not given.brief:
            sums = scratch("prompt sums", self.work.threads * straight.PROMPT_SUMS, "f4")
            product = straight.multiply(*weights, self._factors, *assigned, *packed, sums, *y)
            return [first, [(product, spans * -(-layout.buckets // straight.TASK_BUCKETS))]]
        parts = self._parts(given)
        sums = scratch(("sums", given.lane), parts * layout.all_buckets * BUCKET * vectors, "f4")
        swept = straight.sweep(*weights, *assigned, *packed, parts, sums)
        finished = straight.finish(self._shape, self._factors, *assigned, parts, sums, *y)
        runs = -(-layout.tiles * layout.buckets // straight.FINISH_BUCKETS)
        return [first, [(swept, spans * parts)], [(finished, vectors * runs)]]
