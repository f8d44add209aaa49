"""Bucket folders: their index, and reading them back. Every reader goes through here."""

from effort.models.filenames import index_name, shard_name, staged
from effort.store.index import current_shard, index_bytes, ranked, read_index, shard_metadata
from effort.store.reading import Store, find_index, kinds_in, open_index, open_store

__all__ = [
    "Store", "current_shard", "find_index", "index_bytes", "index_name", "kinds_in", "open_index",
    "open_store", "ranked", "read_index", "shard_metadata", "shard_name", "staged",
]  # fmt: skip
