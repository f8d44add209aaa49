"""`effort export`: a bucket folder or a checkpoint, as another runtime's files."""

import argparse
from typing import Any

from effort.cli.options import bounded
from effort.errors import EffortError

DTYPES = {"gguf": ("f16", "f32", "q8_0"), "hf": ("f16", "f32"), "ggml-replit": ("f16", "f32")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    summary = "a bucket folder or index, a checkpoint, or a Hub repository"
    add("--model", required=True, metavar="PATH_OR_REPO", help=summary)
    add("--revision", help="the repository's branch, tag or commit")
    add("--ranks", type=bounded(int, 1, 16), metavar="N", help="decode only the first N ranks")
    summary = "gguf: llama.cpp; hf: transformers and mlx-lm; ggml-replit: old GPT4All"
    target = add("--format", required=True, choices=DTYPES, help=summary)
    add("--dtype", choices=DTYPES["gguf"], default="f16", help="default: f16; q8_0 is for gguf")

    class Out(argparse.Action):
        """With an output to look at, `run` asks for --format, and for --force in the same line."""

        def __call__(self, parser: Any, args: Any, value: Any, option: Any = None) -> None:
            args.out, target.required = value, False

    add("--out", required=True, action=Out, metavar="PATH", help="a folder for hf, else a file")
    add("--force", action="store_true", help="replace an existing output")
    add("--quiet", action="store_true", help="print only warnings and errors")


def run(args: argparse.Namespace) -> None:
    from effort import store
    from effort.exchange import model, streams
    from effort.exchange.destination import Destination
    from effort.exchange.export import gguf_file, hf, replit
    from effort.io import files
    from effort.io.arrays import F16, F32
    from effort.io.progress import Progress

    folder, index = store.locate(args.model, args.revision)
    out = Destination(files.expand(args.out), args.force, [folder.path])
    # Before the model is opened, which can start a download.
    problems = _flag_problems(args, index is not None)
    try:
        if args.format == "hf" or (args.format is None and out.path.is_dir()):
            out.check_folder(streams.PLAIN_WEIGHTS)
        else:
            out.check_file()
    except EffortError as error:
        problems.append(str(error))
    if problems:
        raise EffortError("; ".join(problems))

    progress = Progress(args.quiet)
    dtype = F32 if args.dtype == "f32" else F16
    if args.format == "ggml-replit":
        replit.export(folder, dtype, out, progress)
    elif args.format == "hf":
        hf.export(model.open_model(folder, index, args.ranks, progress), dtype, out, progress)
    else:
        source = model.open_model(folder, index, args.ranks, progress)
        gguf_file.export(source, args.dtype, out, progress)


def _flag_problems(args: argparse.Namespace, has_buckets: bool) -> list[str]:
    problems = []
    if args.format is None:
        problems.append(f"add --format {' or '.join(DTYPES)}")
    elif args.dtype not in DTYPES[args.format]:
        problems.append(f"{args.format} takes --dtype {' or '.join(DTYPES[args.format])}")
    if args.ranks and (not has_buckets or args.format == "ggml-replit"):
        problems.append("--ranks is for buckets, and this exports a checkpoint")
    return problems
