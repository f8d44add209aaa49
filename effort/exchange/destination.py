"""Outputs that appear whole or not at all, and never in an input's place."""

import contextlib
import fnmatch
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from effort.checkpoint.discovery import weight_files
from effort.errors import EffortError
from effort.families import companions, filenames
from effort.io import commit, files

SMALL_FILES = ("config.json", "params.json", *companions.NAMES)
_MODEL_FILES = (
    *SMALL_FILES, "spiece.model", "*.safetensors", "*.index.json", "pytorch_model*.bin", "*.pth",
    "*.pt",
)  # fmt: skip


def _matching(folder: Path, patterns: Sequence[str]) -> set[str]:
    names = files.file_names(folder)
    return {name for pattern in patterns for name in fnmatch.filter(names, pattern)}


@dataclass(frozen=True)
class Destination:
    """`--out` and `--force`. `inputs` are the files and the model folders that the job reads."""

    path: Path
    force: bool
    inputs: Sequence[Path]

    def check_file(self) -> None:
        if not self.path.exists():
            return
        if not self.path.is_file():
            raise EffortError(f"{self.path} is not a plain file: give --out a file's name")
        self._spare_inputs([self.path])
        if not self.force:
            raise EffortError(f"{self.path} exists: replace it with --force")

    @contextlib.contextmanager
    def file(self, size: int) -> Iterator[files.AtomicFile]:
        self.check_file()
        freed = sum(path.stat().st_size for path in files.leftovers(self.path))
        files.check_room((self.path, size - freed))
        with files.locked_name(self.path), files.AtomicFile(self.path, barrier=True) as out:
            self.check_file()
            yield out
            self.check_file()  # another program may have taken the name meanwhile

    def check_folder(self, weights: str) -> set[str]:
        """The files that a new model replaces. `weights` is the pattern of its own weights."""
        if not self.path.exists():
            return set()
        if not self.path.is_dir():
            raise EffortError(f"{self.path} is a file: give --out a folder's name")
        replaced = _matching(self.path, (weights, *SMALL_FILES))
        self._spare_inputs([self.path, *(self.path / name for name in replaced)])
        names = files.file_names(self.path)
        if others := {*weight_files(names), *fnmatch.filter(names, filenames.ANY)} - replaced:
            raise EffortError(
                f"{self.path} holds weights of another kind ({min(others)}): "
                "choose another folder with --out"
            )
        if names and not self.force:
            raise EffortError(f"{self.path} is not empty: replace its model with --force")
        return replaced

    @contextlib.contextmanager
    def folder(self, weights: str, size: int) -> Iterator[Path]:
        """A folder to fill, whose files then take the place of the output's model."""
        self.check_folder(weights)
        created = not self.path.exists()
        staging = self.path / commit.STAGING
        with commit.writing(self.path):
            try:
                commit.discard(self.path)
                self.check_folder(weights)
                files.check_room((self.path, size))
                staging.mkdir()
                yield staging
                replaced = self.check_folder(weights)
                commit.commit(self.path, {}, files.file_names(staging), replaced)
            finally:
                commit.discard(self.path)
                if created and not any(self.path.iterdir()):
                    self.path.rmdir()

    def _spare_inputs(self, doomed: Sequence[Path]) -> None:
        def identity(path: Path) -> tuple[int, int]:
            status = path.stat()
            return status.st_dev, status.st_ino

        read = [path for path in self.inputs if path.exists()]
        read += [p / name for p in read if p.is_dir() for name in _matching(p, _MODEL_FILES)]
        identities = set(map(identity, read))
        for path in doomed:
            if identity(path) in identities:
                raise EffortError(f"{path} is one of the inputs: choose another --out")
