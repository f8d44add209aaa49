"""What the files of a bucket folder are called. A kind is a format's name, or MIXED."""

from collections.abc import Iterable
from pathlib import Path

from effort.formats.registry import FORMATS

PREFIX = "buckets-"
MIXED = "MIXED"  # a merge of several formats
ANY = f"{PREFIX}*"


def kinds() -> list[str]:
    """A folder means the first of these that it has."""
    return [MIXED, *reversed(FORMATS)]


def kinds_among(names: Iterable[str]) -> list[str]:
    present = set(names)
    return [kind for kind in kinds() if index_name(kind) in present]


def index_name(kind: str) -> str:
    return f"{PREFIX}{kind}.safetensors.index.json"


def shard_prefix(kind: str) -> str:
    return f"{PREFIX}{kind}-"


def shard_name(kind: str, layer: int, layers: int) -> str:
    return f"{shard_prefix(kind)}{layer + 1:05}-of-{layers:05}.safetensors"


def is_bucket_file(name: str) -> bool:
    return name.startswith(PREFIX)


def staged(path: Path) -> Path:
    """Where a file waits while the one that it replaces is still in use."""
    return path.with_name(path.name + ".new")
