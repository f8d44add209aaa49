"""`effort verify`: is every byte of a bucket folder as it was written?"""

import argparse

from effort.cli.options import bounded
from effort.errors import one_line
from effort.io.files import size_text
from effort.io.terminal import warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", help="a bucket folder, or one index file")
    summary = "also print each matrix's decoding error against this checkpoint, worst first"
    add("--model", metavar="SOURCE", help=summary)
    add("--ranks", type=bounded(int, 1), metavar="N", help="the errors of the first N ranks alone")
    summary = "record a template or tokenizer file that you have changed, added or deleted"
    add("--accept", action="append", default=[], metavar="FILE", help=summary)


def run(args: argparse.Namespace) -> None:
    from effort.quality.inspection import verify

    for found in verify(args.folder, args.model, ranks=args.ranks, accept=args.accept):
        sums = f"{found.checksummed} of {found.shards} checksummed"
        print(f"{found.format}: ok, {found.shards} shards, {size_text(found.bytes)}, {sums}")
        if names := ", ".join(found.unchecked):
            is_old = found.unchecked[0].endswith(".index.json")
            way = "converting with --force adds them" if is_old else "--accept FILE records one"
            warn(f"there is no checksum of {names}: {way}")
        for name, error in found.errors.items():
            print(f"{error:10.5f}  {one_line(name)}")
        if found.error is not None:
            print(f"{found.error:10.5f}  all {found.format} matrices (relative Frobenius error)")
