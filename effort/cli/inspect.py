"""`effort inspect`: what a bucket folder holds."""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from effort.io.terminal import one_line

if TYPE_CHECKING:
    from effort.store import Store

_DIMENSIONS = {
    "layers": "num_hidden_layers", "hidden": "hidden_size", "intermediate": "intermediate_size",
    "heads": "num_attention_heads", "kv_heads": "num_key_value_heads", "vocabulary": "vocab_size",
}  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", help="a bucket folder, or one index file")
    add("--json", action="store_true", help="print JSON")
    add("--plot", type=Path, metavar="FILE", help="draw error by layer and magnitude by rank")
    add("--model", metavar="SOURCE", help="measure the plot's errors, instead of estimating them")


def describe(opened: Store) -> dict[str, Any]:
    from effort.models import layout
    from effort.models.config import expert_count

    config, metadata = opened.config, opened.metadata
    matrices = layout.matrices(config)
    weights = sum(math.prod(slot.shape) for slot in matrices)
    buckets = sum(t.spec.nbytes for slot in matrices for t in opened.parts(slot).values())
    dimensions = {name: config[key] for name, key in _DIMENSIONS.items()}
    return {
        "index": opened.index_path.name,
        "format": opened.kind,
        "format_version": metadata["format_version"],
        "effort_version": metadata.get("effort_version"),
        "model": {"type": config["model_type"], **dimensions, "experts": expert_count(config)},
        "source": metadata["source"],
        "settings": metadata["settings"],
        "shards": len(opened.shards),
        "bytes": {
            "files": sum(header.path.stat().st_size for header in opened.shards.values()),
            "buckets": buckets,
            "dense": sum(tensor.spec.nbytes for tensor in opened.tensors.values()) - buckets,
        },
        "bucketed_weights": weights,
        "bits_per_weight": round(8 * buckets / weights, 3),
    }


def run(args: argparse.Namespace) -> None:
    from effort import store
    from effort.io.files import size_text

    opened = store.open_store(args.folder)
    facts = describe(opened)
    if args.plot:
        _plot(opened, args.plot, args.model)
    if args.json:
        print(json.dumps(facts, indent=2))
        return
    facts["size"] = {part: size_text(count) for part, count in facts.pop("bytes").items()}
    for key, value in facts.items():
        if isinstance(value, dict):
            value = ", ".join(f"{k} {v}" for k, v in value.items() if v is not None)
        print(one_line(f"{key.replace('_', ' '):18}{value or 'not recorded'}"))


def _plot(opened: Store, path: Path, model: str | None) -> None:
    from effort.cli import plots
    from effort.quality import analysis

    plots.check_path(path)
    if model:
        errors = analysis.decoding_errors(opened, analysis.source_of(opened, model))
    else:
        errors = analysis.estimated_errors(opened)
    with plots.figure(path, 2) as (left, right):
        title = f"{opened.kind}: decoding error" + ("" if model else ", estimated")
        plots.lines(left, analysis.by_layer(errors), title, "layer", "relative error")
        magnitudes = analysis.magnitude_by_rank(opened)
        plots.lines(right, magnitudes, "magnitude by rank", "rank", "mean |weight|")
