"""The last step: the indexes that make shards a conversion, and the small files, in one commit."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from effort import store
from effort.errors import EffortError
from effort.families import filenames
from effort.io import commit, files, tensorfile
from effort.io.folders import Folder
from effort.io.tensorfile import Header
from effort.pipeline import small
from effort.pipeline.plan import Output
from effort.pipeline.resume import Survey
from effort.store import records, seal


def recover(targets: Sequence[Output], layers: range) -> None:
    """Drop what a killed run had half written."""
    for target in targets:
        _recover_version_1(target)
        for path in map(target.shard_path, layers):
            for leftover in files.leftovers(path) + files.leftovers(commit.staged(path)):
                leftover.unlink()


def _recover_version_1(target: Output) -> None:
    """The first release staged files under other names, and committed by writing the index."""
    committed = []
    with contextlib.suppress(EffortError, FileNotFoundError):
        shards = store.read_index(target.index_path)["metadata"]["shards"]
        committed = [
            path
            for path in map(target.shard_path, target.layers)
            if store.current_shard(path, shards.get(path.name, {}).get("checksum")) != path
        ]
    beside = [target.folder / name for name in seal.SMALL_FILES]
    for path in beside + committed if committed else ():
        with contextlib.suppress(FileNotFoundError):
            filenames.staged(path).replace(path)


def publish(
    surveys: Sequence[Survey], source: dict[str, Any], beside: small.Plan, force: bool
) -> list[Path]:
    """Each survey has every layer's shard by now. Returns the indexes."""
    folder = Folder(surveys[0].target.folder)
    contents = beside.writes | records.updated_indexes(folder, beside.records)
    waiting, leaving = [], list(beside.removals)
    for survey in surveys:
        target = survey.target
        shards = {target.shard_path(n).name: survey.shards[n] for n in target.layers}
        waiting += [name for name, header in shards.items() if header.path.parent != folder.path]
        leaving += store.shards_in(folder, target.format.name) - shards.keys()
        if force or not survey.old or not _describes(survey.old, shards):
            metadata = {"config": target.config, "settings": target.settings, "source": source}
            matrices = target.matrices_in(survey.shards)
            index = store.index_bytes(shards, matrices, metadata, beside.records)
            contents[target.index_path.name] = index
            for header in shards.values():  # some may have been copied here just now
                files.sync(header.path)
    for name, data in beside.copies.items():
        (folder.path / small.COPIES).mkdir(exist_ok=True)
        files.write_atomically(folder.path / small.copy_name(name, data), data)
    commit.commit(folder.path, contents, waiting, leaving)
    return [survey.target.index_path for survey in surveys]


def _describes(index: dict[str, Any], shards: Mapping[str, Header]) -> bool:
    """Then it stays as it is, whichever release wrote it."""
    recorded = {name: r.get("checksum") for name, r in index["metadata"]["shards"].items()}
    found = {name: header.metadata["checksum"] for name, header in shards.items()}
    listed = tensorfile.index_of({name: header.specs for name, header in shards.items()})
    return recorded == found and index.get("weight_map") == listed["weight_map"]
