"""`effort merge`: one folder's tensors, with some taken from others."""

import argparse

from effort.cli.options import bounded
from effort.errors import EffortError
from effort.io.files import expand


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--base", required=True, metavar="DIR", help="a bucket folder or index, or safetensors")
    summary = "take the matching tensors from DIR; a later --take wins"
    add("--take", nargs=2, action="append", default=[], metavar=("GLOB", "DIR"), help=summary)
    summary = "leave the matching tensors out"
    add("--drop", action="append", default=[], metavar="GLOB", help=summary)
    add("--ranks", type=bounded(int, 1), metavar="N", help="keep the first N ranks of Planes")
    add("--out", required=True, metavar="DIR", help="the folder to write")
    add("--force", action="store_true", help="replace the model in an existing folder")
    add("--quiet", action="store_true", help="print only warnings and errors")


def run(args: argparse.Namespace) -> None:
    from effort import store
    from effort.exchange import streams
    from effort.exchange.destination import Destination
    from effort.exchange.merge import buckets, plain
    from effort.io.progress import Progress

    found = {path: store.locate(path) for path in (args.base, *(path for _, path in args.take))}
    indexed = {path: (folder, index) for path, (folder, index) in found.items() if index}
    out = Destination(expand(args.out), args.force, [folder.path for folder, _ in found.values()])
    progress = Progress(args.quiet)
    if not indexed:
        if args.ranks:
            raise EffortError(f"--ranks applies to Planes, and {args.base} holds no bucket files")
        out.check_folder(streams.PLAIN_WEIGHTS)
        folders = {path: plain.open_plain(folder) for path, (folder, _) in found.items()}
        takes = [(pattern, folders[path]) for pattern, path in args.take]
        plain.merge(folders[args.base], takes, args.drop, out, progress)
    elif others := found.keys() - indexed.keys():
        raise EffortError(
            f"{min(indexed)} holds bucket files and {min(others)} does not: convert that first"
        )
    else:
        out.check_folder(buckets.WEIGHTS)
        stores = {path: store.open_index(*place) for path, place in indexed.items()}
        taken = [(pattern, stores[path]) for pattern, path in args.take]
        buckets.merge(stores[args.base], taken, args.drop, out, progress, args.ranks)
