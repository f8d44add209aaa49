"""`effort export`: a bucket folder or a checkpoint, as another runtime's files."""

import argparse
from pathlib import Path

from effort.errors import EffortError

DTYPES = {"gguf": ("f16", "f32", "q8_0"), "hf": ("f16", "f32"), "ggml-replit": ("f16", "f32")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    summary = "a bucket folder or index, a checkpoint, or a Hub repository"
    add("--model", required=True, metavar="PATH_OR_REPO", help=summary)
    add("--revision", help="the repository's branch, tag or commit")
    summary = "gguf: llama.cpp; hf: transformers and mlx-lm; ggml-replit: old GPT4All"
    add("--format", required=True, choices=DTYPES, help=summary)
    add("--dtype", choices=DTYPES["gguf"], default="f16", help="default: f16; q8_0 is for gguf")
    add("--out", required=True, metavar="PATH", help="a folder for hf, else a file")
    add("--force", action="store_true", help="replace an existing output")
    add("--quiet", action="store_true", help="print only warnings and errors")


def run(args: argparse.Namespace) -> None:
    from effort.exchange import model, streams
    from effort.exchange.destination import Destination
    from effort.exchange.export import gguf_file, hf, replit
    from effort.io.arrays import F16, F32
    from effort.io.progress import Progress

    if args.dtype not in DTYPES[args.format]:
        raise EffortError(f"{args.format} takes --dtype {' or '.join(DTYPES[args.format])}")
    progress = Progress(args.quiet)
    folder, index = model.locate(args.model, args.revision)
    out = Destination(Path(args.out).expanduser(), args.force, [folder.path])
    dtype = F32 if args.dtype == "f32" else F16
    # The output is checked first, since opening a repository can start a download.
    if args.format == "hf":
        out.check_folder(streams.PLAIN_WEIGHTS)
        hf.export(model.open_model(folder, index, progress), dtype, out, progress)
    elif args.format == "gguf":
        out.check_file()
        gguf_file.export(model.open_model(folder, index, progress), args.dtype, out, progress)
    else:
        out.check_file()
        replit.export(folder, dtype, out, progress)
