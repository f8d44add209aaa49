"""A folder of a model's files."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Self

from effort.io import commit, files, gguf_names, tensorfile
from effort.io.tensorfile import Stored

PathLike = str | os.PathLike[str]

WEIGHT_ENDINGS = (".safetensors", ".bin", ".pth", ".pt")
GGUF_MAGIC = b"GGUF"
_SNAPSHOT = re.compile(r".*/models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})")


class Folder:
    """A local folder. A subclass may fetch its files when they are asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._change = commit.pending(path) or commit.Change([], [])
        self.names = (files.file_names(path) - {*self._change.leaving}) | {*self._change.arriving}
        self.label = str(path)
        self.gguf_parts: list[str] = []  # once one GGUF model has been picked from its files
        self.repository: str | None = None
        self.revision: str | None = None
        if snapshot := _SNAPSHOT.fullmatch(os.path.abspath(path)):  # noqa: PTH100
            self.repository, self.revision = f"{snapshot[1]}/{snapshot[2]}", snapshot[3]

    @property
    def model_name(self) -> str:
        if self.gguf_parts:
            return gguf_names.model_of(self.gguf_parts[0])
        return Path(self.repository or os.path.abspath(self.path)).name  # noqa: PTH100

    def pick_gguf(self, name: str) -> Self:
        """From now on the folder stands for the model that this file is, or is a part of."""
        self.gguf_parts = gguf_names.parts_of(name, self.names, self.label)
        self.names = set(self.gguf_parts)
        self.label = f"{self.label}/{self.gguf_parts[0]}"
        return self

    def fetch(self, name: str) -> Path:
        """Where to read one of `names`."""
        path = self.path / name
        waits = name in self._change.arriving and commit.staged(path).exists()
        return commit.staged(path) if waits else path

    def fetch_all(self, names: Collection[str]) -> None:
        """Bring these files to this machine, if its disk has room for all of them."""
        files.check_room((self.path, sum(map(self.download_size, names))))
        for name in names:
            self.fetch(name)

    def download_size(self, name: str) -> int:
        return 0

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        """Some of a file's bytes, without fetching the file."""
        with (self.path / name).open("rb") as file:
            file.seek(start)
            return file.read(stop - start)

    def tensors(self, name: str) -> dict[str, Stored]:
        """A safetensors file's header, without fetching the file."""
        return tensorfile.read_header(self.fetch(name)).tensors
