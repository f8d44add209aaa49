"""`effort verify`: is every byte of a bucket folder as it was written?"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from effort.cli.options import bounded
from effort.errors import EffortError, one_line

if TYPE_CHECKING:
    from effort.io.folders import Folder
    from effort.store import Store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", help="a bucket folder, or one index file")
    summary = "also print each matrix's decoding error against this checkpoint, worst first"
    add("--model", metavar="SOURCE", help=summary)
    add("--ranks", type=bounded(int, 1), metavar="N", help="the errors of the first N ranks alone")
    summary = "record a template or tokenizer file that you have changed, added or deleted"
    add("--accept", action="append", default=[], metavar="FILE", help=summary)


def run(args: argparse.Namespace) -> None:
    from effort import store
    from effort.store import records

    if args.ranks and not args.model:
        raise EffortError("--ranks applies to the decoding errors: add --model")
    folder, name = store.find_index(args.folder)
    if args.accept:
        if folder.repository:
            raise EffortError(f"{folder.label} is in the Hub's cache: change a copy of it")
        records.accept(folder.path, dict.fromkeys(Path(file).name for file in args.accept))
        folder, name = store.find_index(args.folder)
    for index in [name] if args.folder.endswith(name) else _every_index(folder):
        opened = store.open_index(folder, index)
        _check_sums(opened)
        if args.model:
            _compare(opened, args.model, args.ranks)


def _every_index(folder: Folder) -> list[str]:
    from effort import store
    from effort.families import filenames

    finished = filenames.kinds_among(folder.names)
    for kind in filenames.kinds():
        if store.shards_in(folder, kind) and kind not in finished:
            raise EffortError(
                f"the {kind} files in {folder.label} are incomplete: there is no index"
            )
    return list(map(filenames.index_name, finished))


def _check_sums(opened: Store) -> None:
    from effort.families import companions
    from effort.io.files import size_text
    from effort.io.terminal import warn
    from effort.store import checks, seal

    folder, recorded = opened.folder, opened.metadata.get("files", {})
    small = sorted(folder.names.intersection(companions.NAMES))
    for name in small:
        seal.check_readable(folder.fetch(name))
    summed = [header for header in opened.shards.values() if "checksum" in header.metadata]
    if damaged := [header.path.name for header in summed if header.fails_checksum()]:
        raise EffortError(
            f"the checksum of {', '.join(damaged)} in {folder.label} is wrong: {checks.MEND}"
        )
    size = size_text(sum(header.path.stat().st_size for header in opened.shards.values()))
    count = len(opened.shards)
    print(f"{opened.kind}: ok, {count} shards, {size}, {len(summed)} of {count} checksummed")
    if not seal.is_sealed(opened.metadata):
        name = opened.index_path.name
        warn(f"{name} and the tokenizer have no checksums: converting with --force adds them")
    elif added := [name for name in small if name not in recorded]:
        warn(f"there is no checksum of {', '.join(added)}: --accept FILE records one")


def _compare(opened: Store, model: str, ranks: int | None) -> None:
    from effort.quality import analysis

    errors = analysis.decoding_errors(opened, analysis.source_of(opened, model), ranks)
    for error in sorted(errors, key=lambda error: -error.relative):
        print(f"{error.relative:10.5f}  {one_line(error.slot.name)}")
    print(f"{analysis.pooled(errors):10.5f}  all {opened.kind} matrices (relative Frobenius error)")
