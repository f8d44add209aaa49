"""Planes matrices, packed for the kernels, and the phases of their matmul."""

import math
from collections.abc import Sequence

from effort.backends.cpu.matmul import DECODE_TOKENS, Operands, PhasedMatrices
from effort.backends.cpu.native import Arguments
from effort.backends.cpu.planes import matmul, matvec
from effort.backends.cpu.planes.bits import BUCKET
from effort.backends.cpu.planes.choose import Selection, choose
from effort.backends.cpu.planes.layout import Weights
from effort.backends.cpu.pool import Phase
from effort.backends.cpu.workspace import Workspace
from effort.formats import Matrix

_LEAST_COLUMNS = 128  # worth a task
_CHOOSING_SPANS = 256  # tiles times vectors that choose their rows at a time: it bounds the scratch


class PackedPlanes(PhasedMatrices):
    def __init__(self, work: Workspace, matrices: Sequence[Matrix]) -> None:
        super().__init__(work, matrices)
        weights = Weights.of(matrices)
        self._layout, self._weights = weights.layout, Arguments(weights)
        self.padded_outputs = weights.all_factors.shape[1]

    def phases(self, given: Operands, reads_all: bool) -> list[Phase]:
        if reads_all:
            return self._every_row(given)
        step = max(_CHOOSING_SPANS // self._layout.tiles // given.per_token, 1) * given.per_token
        parts, starts = self._parts(given), range(0, given.vectors, step)
        chunks = (given.chunk(start, start + step) for start in starts)
        return [phase for chunk in chunks for phase in self._chosen_rows(chunk, parts)]

    def _parts(self, given: Operands) -> int:
        """Into how many tasks to cut a tile for each vector, whatever the count of tokens.

        A task starts with nothing prefetched, so these are the fewest that share out evenly.
        """
        threads, spans = self.work.threads, self._layout.tiles * given.per_token
        if not given.decoding or spans >= 4 * threads:
            return 1
        return min(threads // math.gcd(threads, spans), max(self.inputs // _LEAST_COLUMNS, 1))

    def _chosen_rows(self, given: Operands, parts: int) -> list[Phase]:
        layout, both, vectors = self._layout, (self._weights, given.batch()), given.vectors
        spans, runs = layout.tiles * vectors, -(-layout.buckets // matvec.FINISH_BUCKETS)
        choices = self.scratch(given, "choices", vectors * Selection.length(self.inputs), "i4")
        sums = self.scratch(given, "sums", spans * parts * matvec.SUMS, "f4")
        return [
            [(choose(*both, choices), vectors)],
            [(matvec.add_rows(*both, choices, parts, sums), spans * parts)],
            [(matvec.finish(*both, parts, sums), spans * runs)],
        ]

    def _every_row(self, given: Operands) -> list[Phase]:
        layout, both, vectors = self._layout, (self._weights, given.batch()), given.vectors
        depth = matmul.DECODE_DEPTH if given.decoding else matmul.PREFILL_DEPTH
        x, each = self.quantized(given, self.inputs, depth), 1 if given.decoding else DECODE_TOKENS
        first = [(matmul.quantize_inputs(*both, each, x, depth=depth), -(-vectors // each))]
        spans = self.segments(given) * layout.tiles
        if not given.decoding:
            sums = self.work.scratch("prefill sums", self.work.threads * matmul.PREFILL_SUMS, "f4")
            runs = -(-layout.buckets // matmul.TASK_BUCKETS)
            return [first, [(matmul.prefill(*both, x, sums), spans * runs)]]
        parts, runs = self._parts(given), -(-layout.tiles * layout.buckets // matmul.FINISH_BUCKETS)
        sums = self.scratch(given, "sums", parts * layout.all_buckets * BUCKET * vectors, "f4")
        return [
            first,
            [(matmul.decode_step(*both, x, parts, sums), spans * parts)],
            [(matmul.finish(*both, parts, sums), vectors * runs)],
        ]
