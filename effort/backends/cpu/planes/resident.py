"""A Planes matrix, ready to multiply."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from effort.backends.cpu.flow import LINE
from effort.backends.cpu.planes import prompt, reply
from effort.backends.cpu.planes.bits import BUCKET
from effort.backends.cpu.planes.choose import Selection, choose
from effort.backends.cpu.planes.decode import output_factors
from effort.backends.cpu.planes.layout import Layout
from effort.backends.cpu.pool import Phase, Program
from effort.backends.cpu.workspace import Workspace
from effort.formats import Matrix, Planes, selection

MOST_VECTORS = 258  # of one product, which bounds its scratch memory
PROMPT_VECTORS = 4  # from this many on, decoding each weight once for all of them is faster
_CHOOSING_VECTORS = 16  # that choose their own rows at a time
_MOST_OUTPUTS = 1 << 22  # likewise a bound: vectors times outputs, for a tall matrix
_LEAST_COLUMNS = 128  # worth a task


class Operands(NamedTuple):
    """Where a product finds its inputs and leaves its results. The arrays are the caller's."""

    x: np.ndarray  # `[vectors, at least in]`, with memory to spare after it
    y: np.ndarray  # from `PlanesResident.results`
    effort: np.ndarray  # one fp64
    rows_read: np.ndarray  # uint32, for each vector
    bias: np.ndarray | None = None  # as long as a row of `y`
    lane: int = 0  # products that run side by side need scratch memory of their own


class PlanesResident:
    def __init__(self, work: Workspace, matrix: Matrix) -> None:
        self.work, self.inputs, self.outputs = work, matrix.inputs, matrix.outputs
        layout = self._layout = Layout.of(matrix)
        self._shape, self._records = np.array(layout, np.int64), layout.arrange(matrix)
        self._factors = output_factors(matrix, layout.tiles * layout.buckets * BUCKET)
        self._norms = np.pad(matrix.tensors["norms"], (0, prompt.DEPTH))
        self._inverse_norms = np.zeros_like(self._norms)
        np.divide(1, self._norms, out=self._inverse_norms, where=self._norms > 0)
        self._single: tuple[Program, Operands] | None = None

    def results(self, name: object, vectors: int) -> np.ndarray:
        """Room for `y`. One more line keeps its rows out of each other's cache sets."""
        shape = (_whole_turns(vectors), len(self._factors) + LINE // 4)
        return self.work.scratch(name, shape, np.float32)[:vectors]

    def as_prompt(self, vectors: int, effort: float) -> bool:
        wanted = selection.rows_wanted(effort, Planes.all_ranks * self.inputs)
        return vectors >= PROMPT_VECTORS and wanted >= self._layout.ranks * self.inputs

    def phases(self, given: Operands, as_prompt: bool) -> list[Phase]:
        """The product, as steps of a program."""
        if as_prompt:
            return self._prompt_phases(given)
        phases = []
        for start in range(0, len(given.x), _CHOOSING_VECTORS):
            some = slice(start, start + _CHOOSING_VECTORS)
            x, y, rows_read = given.x[some], given.y[some], given.rows_read[some]
            phases += self._reply_phases(given._replace(x=x, y=y, rows_read=rows_read))
        return phases

    def _after(self, given: Operands) -> tuple[np.ndarray, np.ndarray]:
        """What each output is multiplied by at the end, and what is then added to it."""
        zeros = self.work.scratch("zeros", given.y.shape[1], np.float32)
        return self._factors, zeros if given.bias is None else given.bias

    def _reply_phases(self, given: Operands) -> list[Phase]:
        layout, scratch, vectors = self._layout, self.work.scratch, len(given.x)
        spans = layout.tiles * vectors
        # A task starts with nothing prefetched, so use the fewest that share out evenly.
        threads = self.work.threads
        parts = 1 if spans >= 4 * threads else threads // math.gcd(threads, spans)
        parts = min(parts, max(self.inputs // _LEAST_COLUMNS, 1))
        choices = scratch(
            ("choices", given.lane), vectors * Selection.length(self.inputs), np.int32
        )
        sums = scratch(("sums", given.lane), spans * parts * reply.SUMS, np.float32)
        x, y = (given.x, given.x.strides[0] // 4), (given.y, given.y.strides[0] // 4)
        chosen = choose(self._shape, self._norms, *x, given.effort, choices, given.rows_read)
        added = reply.add_rows(self._shape, self._records, *x, choices, vectors, parts, sums)
        finished = reply.finish(self._shape, sums, vectors, parts, *self._after(given), *y)
        runs = -(-layout.buckets // reply.FINISH_BUCKETS)
        return [[(chosen, vectors)], [(added, spans * parts)], [(finished, spans * runs)]]

    def _prompt_phases(self, given: Operands) -> list[Phase]:
        layout, scratch, vectors = self._layout, self.work.scratch, len(given.x)
        padded, panels = _whole_turns(vectors), -(-self.inputs // prompt.DEPTH)
        packed = scratch(("packed", given.lane), panels * padded * prompt.DEPTH, np.float32)
        units = scratch(("units", given.lane), panels * padded, np.float32)
        x, y = (given.x, given.x.strides[0] // 4), (given.y, given.y.strides[0] // 4)
        given.rows_read[:] = layout.ranks * self.inputs
        packing = prompt.pack(self.inputs, self._norms, *x, vectors, padded, packed, units)
        weights = self._shape, self._records, self._inverse_norms
        product = prompt.multiply(*weights, packed, units, padded, *self._after(given), *y)
        runs = -(-layout.buckets // prompt.TASK_BUCKETS)
        return [[(packing, padded // prompt.VECTORS)], [(product, layout.tiles * runs)]]

    def __call__(self, x: np.ndarray, effort: float) -> tuple[np.ndarray, np.ndarray]:
        y, counts = np.empty((len(x), self.outputs), np.float32), np.empty(len(x), np.uint32)
        as_prompt = self.as_prompt(len(x), effort)
        for some in pieces(len(x), max(_MOST_OUTPUTS // self.outputs, _CHOOSING_VECTORS)):
            with self.work.lock:
                program, given = self._program(some.stop - some.start, as_prompt)
                given.x[:], given.effort[0] = x[some], effort
                self.work.start(program)
                y[some], counts[some] = given.y[:, : self.outputs], given.rows_read
        return y, counts

    def compile_prompts(self) -> None:
        with self.work.lock:
            self._program(PROMPT_VECTORS, as_prompt=True)

    def _program(self, vectors: int, as_prompt: bool) -> tuple[Program, Operands]:
        single = vectors == 1 and not as_prompt
        if single and self._single:
            return self._single
        x = self.work.scratch("x", (vectors, self.inputs), np.float32)
        given = Operands(x, self.results("y", vectors), np.ones(1), np.zeros(vectors, np.uint32))
        made = Program(self.phases(given, as_prompt), brief=single), given
        if single:
            self._single = made
        return made


def _whole_turns(vectors: int) -> int:
    return -(-vectors // prompt.VECTORS) * prompt.VECTORS


def pieces(vectors: int, most: int = MOST_VECTORS) -> list[slice]:
    """Even pieces, so that none is left too short to share the work of decoding."""
    count = -(-vectors // min(most, MOST_VECTORS))
    return [slice(vectors * n // count, vectors * (n + 1) // count) for n in range(count)]
