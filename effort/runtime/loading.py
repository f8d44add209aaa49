"""From files to a model and its tokenizer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from effort import store
from effort.backends import Multiplier, Product, choose_multiplier
from effort.checkpoint import open_checkpoint
from effort.errors import EffortError
from effort.formats import Format, Matrix, selection
from effort.io import sources
from effort.io.folders import PathLike
from effort.io.terminal import warn
from effort.runtime import dense, memory
from effort.runtime.layers import Cost, Projection
from effort.runtime.matrices import check_ranks
from effort.runtime.model import Model
from effort.runtime.tokenizer import load_tokenizer


def load(
    path: PathLike,
    effort: float = 1.0,
    *,
    ranks: int | None = None,
    backend: str = "auto",
    revision: str | None = None,
) -> tuple[Model, Any]:
    """The model and tokenizer of a bucket folder, index file or Hub repository, for mlx-lm.

    `model.effort` can be set at any time. `ranks` loads only the first ranks of each matrix.
    """
    selection.check_effort(effort)
    check_ranks(ranks)
    opened = store.open_store(path, revision)
    tokenizer = load_tokenizer(opened.folder, opened.config)
    model = load_buckets(opened, ranks, backend)
    model.effort = effort
    return model, tokenizer


def load_dense(path: PathLike) -> tuple[Model, Any]:
    """As `load`, for a source checkpoint. It is for batches: each product reads its matrix."""
    checkpoint = open_checkpoint(sources.locate(path)).fetched()
    return dense.unchanged(checkpoint), load_tokenizer(checkpoint.folder, checkpoint.config)


def load_buckets(opened: store.Store, ranks: int | None, backend: str) -> Model:
    if problem := memory.shortage(opened, ranks):
        if ranks is None:
            raise EffortError(problem)
        warn(problem)  # asked for by number, so let it try
    multiplier = choose_multiplier(backend, warn)
    model = Model(
        opened.config,
        lambda slot: opened.tensors[slot.name].read(),
        lambda slots: _project(multiplier, [opened.matrix(slot, ranks) for slot in slots]),
        in_numpy=multiplier.name == "cpu",
    )
    model.description = f"{opened.kind} buckets from {opened.index_path}, on {multiplier.name}"
    return model


def _project(multiplier: Multiplier, matrices: Sequence[Matrix]) -> Projection:
    first = matrices[0]
    by_row = [tensor for name, tensor in first.tensors.items() if name in ("buckets", "outliers")]
    cost = Cost(
        weights=first.inputs * first.outputs,
        rows=first.inputs * first.format.size,
        bytes_a_row=sum(tensor[0].nbytes for tensor in by_row),
        fixed_bytes=first.tensors["bucket.stats"].nbytes,
    )
    groups: dict[Format, list[int]] = {}
    for expert, matrix in enumerate(matrices):
        groups.setdefault(matrix.format, []).append(expert)
    if len(groups) == 1:
        return Projection(multiplier.place(matrices), cost)
    return Projection(_across_formats(multiplier, matrices, groups), cost)


def _across_formats(
    multiplier: Multiplier, matrices: Sequence[Matrix], groups: dict[Format, list[int]]
) -> Product:
    """A merge can leave one projection's experts in several formats. Each takes every vector."""
    placed = []
    for fmt, members in groups.items():
        places = mx.array([members.index(e) if e in members else -1 for e in range(len(matrices))])
        product = multiplier.place([matrices[expert] for expert in members])
        placed.append((product, places, matrices[0].format.size / fmt.size))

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
