"""A folder of a model's files."""

import os
import re
from pathlib import Path

from effort.io import commit, files, tensorfile
from effort.io.tensorfile import Stored

PathLike = str | os.PathLike[str]

WEIGHT_ENDINGS = (".safetensors", ".bin", ".pth", ".pt")
_SNAPSHOT = re.compile(r".*/models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})")


class Folder:
    """Files that are all here already."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._change = commit.pending(path) or commit.Change([], [])
        self.names = (files.file_names(path) - {*self._change.leaving}) | {*self._change.arriving}
        self.label = str(path)
        self.repository: str | None = None
        self.revision: str | None = None
        if snapshot := _SNAPSHOT.fullmatch(os.path.abspath(path)):  # noqa: PTH100
            self.repository, self.revision = f"{snapshot[1]}/{snapshot[2]}", snapshot[3]

    @property
    def model_name(self) -> str:
        return Path(self.repository or os.path.abspath(self.path)).name  # noqa: PTH100

    def fetch(self, name: str) -> Path:
        """Where to read one of `names`."""
        path = self.path / name
        waits = name in self._change.arriving and commit.staged(path).exists()
        return commit.staged(path) if waits else path

    def download_size(self, name: str) -> int:
        return 0

    def tensors(self, name: str) -> dict[str, Stored]:
        """A safetensors file's header, without fetching the file."""
        return tensorfile.read_header(self.fetch(name)).tensors
