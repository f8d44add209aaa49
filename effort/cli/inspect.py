"""`effort inspect`: what a bucket folder holds."""

from __future__ import annotations

import argparse
import json
import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from effort.cli.options import bounded
from effort.errors import one_line

if TYPE_CHECKING:
    from effort.families.config import Config
    from effort.families.layout import Slot
    from effort.store import Store

_DIMENSIONS = {
    "layers": "num_hidden_layers", "hidden": "hidden_size", "intermediate": "intermediate_size",
    "heads": "num_attention_heads", "kv_heads": "num_key_value_heads", "vocabulary": "vocab_size",
}  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", help="a bucket folder, or one index file")
    add("--json", action="store_true", help="print JSON")
    add("--ranks", type=bounded(int, 1), metavar="N", help="describe the first N ranks alone")
    add("--plot", metavar="FILE", help="draw errors, ranks, and where a fit put its bits")
    add("--model", metavar="SOURCE", help="measure the plot's errors, instead of estimating them")


def describe(opened: Store, ranks: int | None = None) -> dict[str, Any]:
    """The weights and their bits are the layers'. A head that is a matrix has its own entry."""
    config, metadata = opened.config, opened.metadata
    in_layers = [slot for slot in opened.formats if slot != opened.head]

    def size(slots: Iterable[Slot], ranks: int | None) -> int:
        return sum(t.spec.nbytes for slot in slots for t in opened.parts(slot, ranks).values())

    def weights(slots: Iterable[Slot]) -> int:
        return sum(math.prod(slot.shape) for slot in slots)

    def bits(slots: list[Slot]) -> float:
        return round(8 * size(slots, ranks) / max(weights(slots), 1), 3)

    head = opened.head and {
        "format": opened.format(opened.head).name,
        "ranks": opened.ranks_to_load(opened.head, ranks),
        "bits_per_weight": bits([opened.head]),
    }
    everything = sum(tensor.spec.nbytes for tensor in opened.tensors.values())
    return {
        "index": opened.index_path.name,
        "format": opened.kind,
        "format_version": metadata["format_version"],
        "effort_version": metadata.get("effort_version"),
        "model": _model(config),
        "source": metadata["source"],
        "settings": metadata["settings"],
        "shards": len(opened.shards),
        "matrices": dict(Counter(fmt.name for fmt in opened.formats.values())),
        "bytes": {
            "files": sum(header.path.stat().st_size for header in opened.shards.values()),
            "buckets": size(opened.formats, ranks),
            "dense": everything - size(opened.formats, None),
        },
        "bucketed_weights": weights(in_layers),
        "bits_per_weight": bits(in_layers),
        "bits_with_head": bits(list(opened.formats)),
        "head": head or {"format": "dense"},
    }


def _model(config: Config) -> dict[str, Any]:
    """None for a dimension that the family does not have, or calls something else."""
    from effort.families.config import expert_count

    dimensions = {name: config.get(key) for name, key in _DIMENSIONS.items()}
    return {"type": config["model_type"], **dimensions, "experts": expert_count(config)}


def run(args: argparse.Namespace) -> None:
    from effort import store
    from effort.io.files import expand, size_text

    opened = store.open_store(args.folder, small_files=False)
    facts = describe(opened, args.ranks)
    if args.plot:
        _plot(opened, expand(args.plot), args.model, args.ranks)
    if args.json:
        print(json.dumps(facts, indent=2))
        return
    facts["size"] = {part: size_text(count) for part, count in facts.pop("bytes").items()}
    for key, value in facts.items():
        if isinstance(value, dict):
            value = _listed(value)
        print(one_line(f"{key.replace('_', ' '):18}{value or 'not recorded'}"))


def _listed(facts: dict[str, Any]) -> str:
    known = {key: value for key, value in facts.items() if value is not None}
    return ", ".join(
        f"{k} ({_listed(v)})" if isinstance(v, dict) else f"{k} {v}" for k, v in known.items()
    )


def _plot(opened: Store, path: Path, model: str | None, ranks: int | None) -> None:
    from effort.cli import plots
    from effort.formats import Fitted
    from effort.quality import analysis

    plots.check_path(path)
    if model:
        errors = analysis.decoding_errors(opened, analysis.source_of(opened, model), ranks)
    else:
        errors = analysis.estimated_errors(opened, ranks)
    is_fitted = any(isinstance(fmt, Fitted) for fmt in opened.formats.values())
    with plots.figure(path, 2 + is_fitted) as (left, right, *third):
        title = f"{opened.kind}: decoding error" + ("" if model else ", estimated")
        plots.lines(left, analysis.by_layer(errors), title, "layer", "relative error")
        left.set_ylim(top=1.1 * left.get_ylim()[1])  # Planes errs alike everywhere
        magnitudes = analysis.magnitude_by_rank(opened, ranks)
        plots.lines(right, magnitudes, "magnitude by rank", "rank", "mean |weight|")
        for axes in third:
            bits = analysis.bits_by_layer(opened, ranks)
            plots.lines(axes, bits, "where the bits went", "layer", "bits per weight")
