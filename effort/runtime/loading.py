"""From files to a model and its tokenizer."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from effort import store
from effort.backends import Multiplier, Product, choose_multiplier
from effort.backends.cpu.workspace import Workspace
from effort.checkpoint import open_checkpoint
from effort.errors import EffortError
from effort.formats import Fitted, Format, Matrix, selection
from effort.formats.base import check_count
from effort.io import sources
from effort.io.folders import PathLike
from effort.io.terminal import warn
from effort.runtime import memory
from effort.runtime.cpu import route as cpu_route
from effort.runtime.matrices import check_ranks
from effort.runtime.metal import route as metal_route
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
    if threads is not None:
        threads = check_count(threads, 1, MAX_THREADS, "threads")
    adapter = None if adapter_path is None else adapters.read(adapter_path)
    opened = store.open_store(path, revision, verify)
    tokenizer = load_tokenizer(opened.folder, opened.config)
    model = load_buckets(opened, ranks, backend, threads)
    if adapter:
        adapter.apply(model)
    model.effort = effort
    return model, tokenizer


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
            lambda slots: _project(multiplier, [opened.matrix(slot, ranks) for slot in slots]),
            _as_head(multiplier, opened.matrix(opened.head, ranks)) if opened.head else None,
        )
        if multiplier.name == "cpu":
            for table in (m for m in model.modules() if isinstance(m, Embeddings)):
                table.threads = threads
            model.choose_route(functools.partial(cpu_route.choose, work=Workspace(threads)))
        else:
            Siblings.link(model, multiplier)
        if on_gpu():
            kvcache.narrow(model)
        if on_metal:
            model.choose_route(metal_route.choose)
    model.description = f"{opened.kind} buckets from {opened.index_path}, on {multiplier.name}"
    return model


def _cost(*experts: Matrix) -> Cost:
    """What a matmul reads. Fitted experts differ in size, and count as their mean."""
    each = [matrix.traffic for matrix in experts if matrix.format == experts[0].format]
    return Cost(*np.mean(each, axis=0).tolist())


def _as_head(multiplier: Multiplier, matrix: Matrix) -> Projection:
    cost = _cost(matrix)._replace(in_head=True)
    fmt, shape = matrix.format, (matrix.outputs, matrix.inputs)
    product = multiplier.place([matrix])
    return Projection(product, cost, fmt.head_effort_bonus, shape, isinstance(fmt, Fitted))


def _project(multiplier: Multiplier, matrices: Sequence[Matrix]) -> Projection:
    first = matrices[0]
    experts = (len(matrices),) if len(matrices) > 1 else ()
    cost, shape = _cost(*matrices), (*experts, first.outputs, first.inputs)
    groups: dict[Format, list[int]] = {}
    for expert, matrix in enumerate(matrices):
        groups.setdefault(matrix.format, []).append(expert)
    if len(groups) == 1:
        return Projection(multiplier.place(matrices), cost, shape=shape)
    return Projection(_across_formats(multiplier, matrices, groups), cost, shape=shape)


def _across_formats(
    multiplier: Multiplier, matrices: Sequence[Matrix], groups: dict[Format, list[int]]
) -> Product:
    """The matmul of experts that a merge left in several formats. Each takes every vector."""
    placed = []
    for fmt, members in groups.items():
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
