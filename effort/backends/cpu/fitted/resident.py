"""Fitted matrices, ready to multiply."""

from collections.abc import Sequence

import numpy as np

from effort.backends.cpu.fitted.inputs import pack
from effort.backends.cpu.fitted.layout import BLOCK, Blocks
from effort.backends.cpu.fitted.multiply import multiply
from effort.backends.cpu.planes.bits import BUCKET
from effort.backends.cpu.pool import Phase
from effort.backends.cpu.product import BRIEF_TOKENS, Operands, PhasedResident, strided
from effort.backends.cpu.workspace import Workspace
from effort.formats import Matrix

_TASKS_PER_THREAD = 4  # of a reply: longer runs stream better, and shorter ones end together
_PROMPT_BUCKETS = 2  # for each task


class FittedResident(PhasedResident):
    """Four columns share each word, so a lower effort masks bits, and skips none."""

    def __init__(self, work: Workspace, matrices: Sequence[Matrix]) -> None:
        super().__init__(work, matrices)
        self._matrices = [Blocks.of(work, matrix) for matrix in matrices]
        self._table = np.array([matrix.words() for matrix in self._matrices], np.int64)
        self._columns = max(BLOCK, *(matrix.columns for matrix in self._matrices))
        self.padded_outputs = len(self._matrices[0].factors)

    def phases(self, given: Operands, reads_all: bool) -> list[Phase]:
        scratch, vectors, columns = self.work.scratch, given.vectors, self._columns
        masks_stride, threads = 0 if reads_all else columns, self.work.threads
        packed = (
            scratch(("packed", given.lane), vectors * columns, "i2"),
            scratch(("units", given.lane), vectors * columns // BLOCK, "f4"),
            scratch(("masks", given.lane), vectors * masks_stride, "i2"),
        )
        values = scratch(("values", given.lane), threads * columns, "f4")
        assigned, each = (
            (self._table, given.assignment, vectors),
            1 if given.brief else BRIEF_TOKENS,
        )
        packing = pack(
            *assigned, *strided(given.x), given.sharing, each, given.effort, columns, values,
            *packed, given.rows_read, reads_all=reads_all,
        )  # fmt: skip
        buckets, run = self.padded_outputs // BUCKET, _PROMPT_BUCKETS
        if given.brief:
            run = -(-buckets * given.per_token // (_TASKS_PER_THREAD * threads))
        product = multiply(*assigned, *packed, masks_stride, buckets, run, *strided(given.y))
        tasks = self.segments(given) * -(-buckets // run)
        return [[(packing, -(-vectors // each))], [(product, tasks)]]
