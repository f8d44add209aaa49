"""Fitted matrices, packed for the kernels, and the phases of their matmul."""

from collections.abc import Sequence

import numpy as np

from effort.backends.cpu.fitted.inputs import quantize_inputs
from effort.backends.cpu.fitted.layout import BLOCK, Blocks
from effort.backends.cpu.fitted.matmul import multiply
from effort.backends.cpu.flow import Rows
from effort.backends.cpu.matmul import DECODE_TOKENS, Operands, PhasedMatrices
from effort.backends.cpu.planes.bits import BUCKET
from effort.backends.cpu.pool import Phase
from effort.backends.cpu.workspace import Workspace
from effort.formats import Matrix

_TASKS_PER_THREAD = 4  # in decoding: longer runs stream better, and shorter ones end together
_PREFILL_BUCKETS = 2  # for each task


class PackedFitted(PhasedMatrices):
    """Four columns share each word, so a lower effort masks bits, and skips none."""

    def __init__(self, work: Workspace, matrices: Sequence[Matrix]) -> None:
        super().__init__(work, matrices)
        self._matrices = [Blocks.of(work, matrix) for matrix in matrices]
        self._table = np.array([matrix.words() for matrix in self._matrices], np.int64)
        self._columns = max(BLOCK, *(matrix.columns for matrix in self._matrices))
        self.padded_outputs = len(self._matrices[0].factors)

    def phases(self, given: Operands, reads_all: bool) -> list[Phase]:
        columns, threads, both = self._columns, self.work.threads, (self._table, given.batch())
        x, stride = self.quantized(given, columns, BLOCK), 0 if reads_all else columns
        masks = Rows(self.scratch(given, "masks", given.vectors * stride, "i2"), stride)
        values = Rows(self.scratch(given, "values", threads * columns, "f4"), columns)
        buckets, each, run = self.padded_outputs // BUCKET, DECODE_TOKENS, _PREFILL_BUCKETS
        if given.decoding:
            each, run = 1, -(-buckets * given.per_token // (_TASKS_PER_THREAD * threads))
        rounding = quantize_inputs(*both, each, values, x, masks, reads_all=reads_all)
        return [
            [(rounding, -(-given.vectors // each))],
            [(multiply(*both, x, masks, buckets, run), self.segments(given) * -(-buckets // run))],
        ]
