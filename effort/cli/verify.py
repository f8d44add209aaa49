"""`effort verify`: is every byte of a bucket folder as it was written?"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from effort.errors import EffortError

if TYPE_CHECKING:
    from effort.store import Store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a bucket folder, or one index file")
    summary = "also print each matrix's decoding error against this checkpoint, worst first"
    parser.add_argument("--model", metavar="SOURCE", help=summary)


def run(args: argparse.Namespace) -> None:
    from effort import store
    from effort.models import filenames

    folder, name = store.find_index(args.folder)
    one_index = args.folder.endswith(name)
    for kind in () if one_index else filenames.kinds():
        has_shards = any(n.startswith(filenames.shard_prefix(kind)) for n in folder.names)
        if has_shards and store.index_name(kind) not in folder.names:
            raise EffortError(
                f"the {kind} files in {folder.label} are incomplete: there is no index"
            )
    for index in [name] if one_index else map(store.index_name, store.kinds_in(folder)):
        opened = store.open_index(folder, index)
        _check_sums(opened)
        if args.model:
            _compare(opened, args.model)


def _check_sums(opened: Store) -> None:
    from effort.io.files import size_text

    summed = [header for header in opened.shards.values() if "checksum" in header.metadata]
    damaged = [h.path.name for h in summed if h.fails_checksum()]
    if damaged:
        raise EffortError(
            f"the checksum of {', '.join(damaged)} in {opened.folder.label} is wrong: "
            "running the conversion again repairs it"
        )
    size = size_text(sum(header.path.stat().st_size for header in opened.shards.values()))
    count = len(opened.shards)
    print(f"{opened.kind}: ok, {count} shards, {size}, {len(summed)} of {count} checksummed")


def _compare(opened: Store, model: str) -> None:
    from effort.quality import analysis

    errors = analysis.decoding_errors(opened, analysis.source_of(opened, model))
    for error in sorted(errors, key=lambda error: -error.relative):
        print(f"{error.relative:10.5f}  {error.slot.name}")
    print(f"{analysis.pooled(errors):10.5f}  all {opened.kind} matrices (relative Frobenius error)")
