"""From files to a model and its tokenizer."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from effort import store
from effort.backends import Matmul, Multiplier, choose_multiplier
from effort.backends.cpu.workspace import Workspace
from effort.checkpoint import open_checkpoint
from effort.errors import EffortError
from effort.families.layout import Slot
from effort.formats import Matrix, selection
from effort.formats.base import check_count
from effort.io import sources
from effort.io.folders import PathLike
from effort.io.terminal import warn
from effort.runtime import memory
from effort.runtime.cpu.route import ProgramRoute
from effort.runtime.matrices import check_ranks
from effort.runtime.metal.route import MetalRoute
from effort.runtime.model import adapters, dense, graphs, kvcache
from effort.runtime.model.base import Model
from effort.runtime.model.embeddings import Embeddings
from effort.runtime.model.layers import Projection, Siblings, on_gpu
from effort.runtime.model.meter import Cost
from effort.text.tokenizer import load_tokenizer

MAX_THREADS = 256


def load(
    path: PathLike,
    effort: float = 1.0,
    *,
    ranks: int | None = None,
    backend: str = "auto",
    revision: str | None = None,
    threads: int | None = None,
    verify: bool = True,
    adapter_path: PathLike | None = None,
) -> tuple[Model, Any]:
    """The model and tokenizer of a bucket folder, index file or Hub repository, for mlx-lm.

    `model.effort` can be set at any time. `ranks` loads only the first ranks of each matrix.
    `threads` is for the CPU back end. `verify=False` skips the checksums. `adapter_path` is a
    folder with one of mlx-lm's LoRA adapters.
    """
    selection.check_effort(effort)
    check_ranks(ranks)
    threads = check_threads(threads)
    adapter = None if adapter_path is None else adapters.read(adapter_path)
    opened = store.open_store(path, revision, verify)
    tokenizer = load_tokenizer(opened.folder, opened.config)
    model = load_buckets(opened, ranks, backend, threads)
    if adapter:
        adapter.apply(model)
    model.effort = effort
    return model, tokenizer


def check_threads(threads: int | None) -> int | None:
    return None if threads is None else check_count(threads, 1, MAX_THREADS, "threads")


def load_dense(path: PathLike) -> tuple[Model, Any]:
    """As `load`, for a source checkpoint. It is for batches: each matmul reads its matrix."""
    checkpoint = open_checkpoint(sources.locate(path)).fetched()
    return dense.unchanged(checkpoint), load_tokenizer(checkpoint.folder, checkpoint.config)


def load_buckets(
    opened: store.Store, ranks: int | None, backend: str, threads: int | None = None
) -> Model:
    multiplier = choose_multiplier(backend, warn, threads, opened.formats.values())
    on_metal = multiplier.name.startswith("metal")
    if {opened.ranks_to_load(slot, ranks) for slot in opened.formats if slot != opened.head} == {1}:
        warn("with one rank the answers will be poor: for less memory, convert with --memory")
    # With the matmuls on the CPU, a graph on the GPU would wait for every one of them.
    with mx.stream(mx.default_device() if on_metal else mx.cpu):
        if problem := memory.shortage(opened, ranks):
            if ranks is None:
                raise EffortError(problem)
            warn(problem)  # asked for by number, so let it try
        model = graphs.build(
            opened.config,
            lambda slot: memory.dense_values(opened, slot),
            lambda slots: project(opened, multiplier, ranks, slots),
            project(opened, multiplier, ranks, [opened.head]) if opened.head else None,
        )
        if multiplier.name == "cpu":
            for table in (m for m in model.modules() if isinstance(m, Embeddings)):
                table.threads = threads
            model.choose_route(functools.partial(ProgramRoute, work=Workspace(threads)))
        else:
            Siblings.link(model, multiplier)
        if on_gpu():
            kvcache.narrow(model)
        if on_metal:
            model.choose_route(MetalRoute)
    model.description = f"{opened.kind} buckets from {opened.index_path}, on {multiplier.name}"
    return model


def project(
    opened: store.Store, multiplier: Multiplier, ranks: int | None, slots: Sequence[Slot]
) -> Projection:
    """Load a matrix, or one for each expert, and pack it for the multiplier."""
    matrices = [opened.matrix(slot, ranks) for slot in slots]
    fmt, is_head = matrices[0].format, slots[0] == opened.head
    alike = [matrix for matrix in matrices if matrix.format == fmt]
    mixed = len(alike) < len(matrices)
    product = _across_formats(multiplier, matrices) if mixed else multiplier.place(matrices)
    # Fitted experts differ in size, and count as their mean.
    cost = Cost._make([*np.mean(list(map(_sizes, alike)), axis=0).tolist(), is_head])
    shape = (len(slots), *slots[0].shape) if len(slots) > 1 else slots[0].shape
    bonus = fmt.head_effort_bonus if is_head else 0.0
    return Projection(product, cost, bonus, shape, fmt.calibrated)


def _sizes(matrix: Matrix) -> tuple[int, ...]:
    """The first fields of its `Cost`."""
    loaded = sum(tensor.nbytes for tensor in matrix.tensors.values())
    per_row, fixed = matrix.format.bytes_read(matrix.tensors)
    return matrix.inputs * matrix.outputs, matrix.all_rows, per_row, fixed, loaded


def _across_formats(multiplier: Multiplier, matrices: Sequence[Matrix]) -> Matmul:
    """The matmul of experts that a merge left in several formats. Each takes every vector."""
    placed = []
    for fmt in dict.fromkeys(matrix.format for matrix in matrices):
        members = [expert for expert, matrix in enumerate(matrices) if matrix.format == fmt]
        places = mx.array([members.index(e) if e in members else -1 for e in range(len(matrices))])
        product = multiplier.place([matrices[expert] for expert in members])
        placed.append((product, places, matrices[0].format.all_ranks / fmt.all_ranks))

    def across(x: mx.array, experts: mx.array | None, effort: float) -> tuple[mx.array, mx.array]:
        assert experts is not None
        y, rows_read = mx.array(0.0), mx.array(0.0)
        for product, places, row_length in placed:
            place = places[experts]
            its_y, its_rows = product(x, mx.maximum(place, 0).astype(mx.uint32), effort)
            y = mx.where(place[:, None] >= 0, its_y, y)
            rows_read = mx.where(place >= 0, its_rows * row_length, rows_read)
        return y, rows_read

    return across
