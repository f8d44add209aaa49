"""`effort export`: a bucket folder or a checkpoint, as another runtime's files."""

import argparse
from typing import Any

from effort.cli.options import bounded
from effort.exchange.export import DTYPES, MOST_RANKS, export


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    summary = "a bucket folder or index, a checkpoint, or a Hub repository"
    add("--model", required=True, metavar="PATH_OR_REPO", help=summary)
    add("--revision", help="the repository's branch, tag or commit")
    summary = "decode only the first N ranks"
    add("--ranks", type=bounded(int, 1, MOST_RANKS), metavar="N", help=summary)
    summary = "gguf: llama.cpp; hf: transformers and mlx-lm; ggml-replit: old GPT4All"
    target = add("--format", required=True, choices=DTYPES, help=summary)
    add("--dtype", choices=DTYPES["gguf"], help="default: the source's; q8_0 is for gguf")

    class Out(argparse.Action):
        """Given an output, `export` asks for --format itself, and for --force in that line."""

        def __call__(self, parser: Any, args: Any, value: Any, option: Any = None) -> None:
            args.out, target.required = value, False

    add("--out", required=True, action=Out, metavar="PATH", help="a folder for hf, else a file")
    add("--force", action="store_true", help="replace an existing output")
    add("--quiet", action="store_true", help="print only warnings and errors")


def run(args: argparse.Namespace) -> None:
    options = ("format", "dtype", "revision", "ranks", "force", "quiet")
    export(args.model, args.out, **{name: getattr(args, name) for name in options})
