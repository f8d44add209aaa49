"""`effort inspect`: what a bucket folder holds."""

import argparse
import json
from pathlib import Path
from typing import Any

from effort.cli.options import bounded
from effort.errors import one_line
from effort.io.files import expand, size_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", help="a bucket folder, or one index file")
    add("--json", action="store_true", help="print JSON")
    add("--ranks", type=bounded(int, 1), metavar="N", help="describe the first N ranks alone")
    add("--plot", metavar="FILE", help="draw errors, ranks, and where a fit put its bits")
    add("--model", metavar="SOURCE", help="measure the plot's errors, instead of estimating them")


def run(args: argparse.Namespace) -> None:
    from effort.quality.inspection import inspect

    facts = inspect(args.folder, ranks=args.ranks)
    if args.plot:
        _plot(args.folder, expand(args.plot), args.model, args.ranks)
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


def _plot(folder: str, path: Path, model: str | None, ranks: int | None) -> None:
    from effort import store
    from effort.cli import plots
    from effort.quality import analysis

    plots.check_path(path)
    opened = store.open_store(folder, small_files=False)
    if model:
        errors = analysis.decoding_errors(opened, analysis.source_of(opened, model), ranks)
    else:
        errors = analysis.estimated_errors(opened, ranks)
    is_fitted = any(fmt.calibrated for fmt in opened.formats.values())
    with plots.figure(path, 2 + is_fitted) as (left, right, *third):
        title = f"{opened.kind}: decoding error" + ("" if model else ", estimated")
        plots.lines(left, analysis.by_layer(errors), title, "layer", "relative error")
        left.set_ylim(top=1.1 * left.get_ylim()[1])  # Planes errs alike everywhere
        magnitudes = analysis.magnitude_by_rank(opened, ranks)
        plots.lines(right, magnitudes, "magnitude by rank", "rank", "mean |weight|")
        for axes in third:
            bits = analysis.bits_by_layer(opened, ranks)
            plots.lines(axes, bits, "where the bits went", "layer", "bits per weight")
