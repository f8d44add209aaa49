"""`effort evaluate`: the quality of quantized models, side by side."""

import argparse
import contextlib
import dataclasses
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from effort.cli import options
from effort.errors import one_line
from effort.io.files import size_text

if TYPE_CHECKING:
    from effort.quality.evaluation import Measurement

# Each column's heading, and its cell. A column with no cell at all is left out.
_COLUMNS: dict[str, Callable[["Measurement"], Any]] = {
    "size": lambda row: row.size and size_text(row.size),
    "KL": lambda row: f"{row.kl:.4f} +- {row.kl_error:.4f}",
    "top-1": lambda row: f"{row.top1:.1%}",
    "perplexity": lambda row: f"{row.perplexity:.2f}",
    "bits read": lambda row: f"{row.bits_read:.2f}",
    "share": lambda row: row.method == "buckets" and f"{row.share_read:.3f}",
    "resident": lambda row: row.method == "buckets" and f"{row.bits_resident:.2f}",
    "head": lambda row: f"{row.head_bits_read:.2f}" if row.head_bits_read else "dense",
    "tokens/s": lambda row: row.tokens_per_second and f"{row.tokens_per_second:.1f}",
}


def _listed(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def comma_list(text: str) -> list[Any]:
        return [parse(item) for item in text.split(",") if item]

    return comma_list


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    summary = "bucket folders, MLX folders, GGUF files or checkpoints: paths, cached or Hub names"
    add("--model", required=True, nargs="+", action="extend", help=summary)
    add("--reference", metavar="SOURCE", help="the checkpoint to compare with (default: theirs)")
    add("--text", type=Path, metavar="FILE", help="UTF-8 text to predict (default: built in)")
    add("--windows", type=options.bounded(int, 1), default=8, help="default: 8")
    add("--window-tokens", type=options.bounded(int, 2), help="default: 512")
    summary = "for bucket folders (default: 1,0.7,0.5,0.3)"
    add("--efforts", type=_listed(options.effort), nargs="+", help=summary)
    summary = "add the reference as MLX would round it (default: 8,6,4,3 beside a bucket folder)"
    add("--mlx-bits", type=_listed(int), metavar="LIST", help=summary)
    options.add_loading(parser)
    add("--threads", type=options.bounded(int, 1), metavar="N", help="for the cpu back end")
    add("--json", action="store_true", help="print the results as JSON")
    add("--plot", type=Path, metavar="FILE", help="draw KL divergence against size")


def _print_table(rows: list["Measurement"]) -> None:
    labels = ["", *(one_line(row.label) for row in rows)]
    columns = [[label.ljust(max(map(len, labels))) for label in labels]]
    for heading, cell in _COLUMNS.items():
        if any(map(cell, rows)):
            cells = [heading, *(cell(row) or "-" for row in rows)]
            columns.append([each.rjust(max(map(len, cells))) for each in cells])
    for line in zip(*columns, strict=True):
        print(*line, sep="  ")
    print("KL is in nats per token, with its standard error. Bits are per weight of the layers,")
    print("and `head` is those of the output head: where it is dense, it is not quantized.")


def run(args: argparse.Namespace) -> None:
    from effort.cli import plots
    from effort.quality.evaluation import evaluate

    if args.plot:
        plots.check_path(args.plot)
    passed = "text", "windows", "window_tokens", "mlx_bits", "ranks", "backend", "threads"
    settings = {name: getattr(args, name) for name in (*passed, "revision")}
    efforts = args.efforts and [effort for listed in args.efforts for effort in listed]
    with contextlib.redirect_stdout(sys.stderr):  # stdout is for the results
        found = evaluate(args.model, args.reference, efforts=efforts, **settings)

    title, first = f"{found.windows} windows of {found.window_tokens} tokens", found.results[1]
    if args.json:
        facts = {"format": first.format, "head_included": first.head_bits_read is not None}
        print(json.dumps(facts | {"ranks": args.ranks} | dataclasses.asdict(found), indent=2))
    else:
        print(title, "of", one_line(str(args.text or "the built-in text")))
        _print_table(found.results)
    if args.plot:
        with plots.figure(args.plot, 1) as (axes,):
            plots.quality(axes, found.results[1:], title)
