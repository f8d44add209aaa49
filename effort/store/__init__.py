"""Bucket folders: their index, and reading them back. Every reader goes through here."""

from effort.families.filenames import index_name, shard_name
from effort.store.index import current_shard, index_bytes, ranked, read_index, shard_metadata
from effort.store.reading import (
    Store,
    find_index,
    kinds_in,
    locate,
    open_index,
    open_store,
    shards_in,
)

__all__ = [
    "Store", "current_shard", "find_index", "index_bytes", "index_name", "kinds_in", "locate",
    "open_index", "open_store", "ranked", "read_index", "shard_metadata", "shard_name",
    "shards_in",
]  # fmt: skip
