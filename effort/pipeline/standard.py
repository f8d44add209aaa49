"""The writer of a fit into another runtime's format, such as an MLX folder or a GGUF file.

The files are laid out in a hidden folder and filled in place. A journal beside them lists the
finished layers, and they get their names only when all are whole.
"""

from __future__ import annotations

import contextlib
import math
import shlex
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from effort.checkpoint import Checkpoint, discovery
from effort.errors import EffortError
from effort.families import layout
from effort.io import commit, files
from effort.io.progress import Progress
from effort.pipeline import plan, resume
from effort.quantize.codebooks import Codebook
from effort.quantize.codebooks.affine import Affine
from effort.quantize.codebooks.k_quants import KQuants
from effort.quantize.divergence import Verdict
from effort.quantize.fit import Record, Result, Target
from effort.writers import card
from effort.writers.container import Container

_JOURNAL = ".fit.json"


class Standard(NamedTuple):
    """A format. `open` takes the source, the file's name if one was given, and the bits."""

    name: str
    open: Callable[[Checkpoint, str | None, float], tuple[Container, Codebook]]
    has_card: bool = False


def _open_mlx(checkpoint: Checkpoint, *_: object) -> tuple[Container, Codebook]:
    from effort.writers.mlx_folder import MlxFolder

    folder = MlxFolder(checkpoint)
    return folder, Affine(bf16=folder.scale_type == "BF16")


def _open_gguf(
    checkpoint: Checkpoint, file_name: str | None, bits: float
) -> tuple[Container, Codebook]:
    from effort.writers.gguf import GgufFile

    return GgufFile(checkpoint, file_name), KQuants.for_size(bits)


STANDARDS = {"mlx": Standard("mlx", _open_mlx, True), "gguf": Standard("gguf", _open_gguf, True)}


def parameters(checkpoint: Checkpoint) -> int:
    return sum(math.prod(slot.shape) for slot in layout.slots(checkpoint.config))


class StandardFit:
    """Into the folder `out`, or as the file `out` if that ends in the format's name.

    `size` is the most bytes of all its files. `flags` are those that would make it again.
    """

    is_finished = False  # a finished one is refused or replaced

    def __init__(
        self,
        checkpoint: Checkpoint,
        out: Path,
        standard: Standard,
        size: int,
        calibration: resume.Calibration,
        flags: list[str],
        force: bool,
    ) -> None:
        self._is_file = standard.name == "gguf" and out.suffix.lower() == ".gguf"
        self.folder, self._out = out.parent if self._is_file else out, out
        self._staging = (
            out.with_name(f".{out.name}.unfinished") if self._is_file else out / commit.STAGING
        )
        self._card = f"{out.stem}.md" if self._is_file else card.NAME
        self._standard, self._size, self._flags, self._force = standard, size, flags, force
        self._open(checkpoint)
        self._settings = {"format": standard.name, "bits": round(self.bits, 4), "budget": size}
        self._settings |= calibration.settings
        self._journal: dict[str, Any] = {"records": []}
        self._records: dict[str, Record] = {}
        self._replaced()
        self._earlier_journal()

    def _open(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, name = checkpoint, self._out.name if self._is_file else None
        count = parameters(checkpoint)
        self._container, codebook = self._standard.open(checkpoint, name, 8 * self._size / count)
        units = self._container.units
        fixed = self._container.fixed_bytes + card.MOST_BYTES * self._standard.has_card
        prices = [codebook.prices(slot).values() for unit in units for slot in unit.slots]
        least, most = (fixed + int(sum(map(end, prices))) for end in (min, max))
        if not units:
            raise EffortError(
                f"{self._standard.name} can quantize no matrix of this model's widths"
            )
        if self._size < least:
            bits = math.ceil(800 * least / count) / 100
            raise EffortError(
                f"the smallest {self._standard.name} fit of this model takes "
                f"{-(-least // 10**6)}MB: give --bits {bits} or more"
            )
        self._planned = min(self._size, most)
        self.target, self.bits = (
            Target(codebook, self._size - fixed, units),
            8 * self._planned / count,
        )

    def _replaced(self) -> list[Path]:
        """The files of an earlier fit that this one takes the place of. No others are touched."""
        its_card = self.folder / self._card
        is_ours = its_card.is_file() and card.MARK.encode() in its_card.read_bytes()
        if self._is_file:
            found = [path for path in (its_card, self._out) if path.exists()]
            is_ours = (is_ours or not its_card.exists()) and not self._out.is_dir()
        else:
            names = files.file_names(self.folder) if self.folder.exists() else ()
            found = [self.folder / name for name in sorted(names)]
        source = self._checkpoint.folder
        if {path.resolve() for path in found} & {
            (source.path / n).resolve() for n in self._checkpoint.shards
        }:
            raise EffortError(f"{self._out} holds the source: choose another place with --out")
        if found and not is_ours:
            raise EffortError(
                f"{self.folder} holds {found[0].name}, which no fit wrote: choose another --out"
            )
        if found and not self._force:
            raise EffortError(
                f"{self._out} exists: replace it with --force, or choose another --out"
            )
        return found

    def _earlier_journal(self) -> dict[str, Any] | None:
        """That of a stopped run of this very fit."""
        path = self._staging / _JOURNAL
        if not path.exists() or commit.pending(self.folder):
            return None
        try:
            journal = files.read_json(path)
            sizes = {name: (self._staging / name).stat().st_size for name in journal["files"]}
        except (EffortError, KeyError, FileNotFoundError):
            return None  # what it describes is not there
        is_other = resume.is_other_fit(self._out, journal["settings"], self._settings, self._force)
        return None if is_other or sizes != journal["files"] else journal

    def plan(self, progress: Progress) -> int:
        size = f"{self.bits:.2f} bits per weight, {files.size_text(self._planned)} on disk"
        progress.say(f"output: {self._standard.name}, {size}, in {self._out}")
        for note in getattr(self._container, "notes", ()):
            progress.warn(note)
        plan.warn_of_wasted_bits(self._checkpoint, self.bits, progress)
        written = sum(path.stat().st_blocks * 512 for path in self._staged())
        return max(self._planned - written, 0)

    def _staged(self) -> list[Path]:
        return [p for p in self._staging.rglob("*") if p.is_file() and not p.name.startswith(".")]

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with files.locked_name(self._out) if self._is_file else commit.writing(self.folder):
            try:
                yield
            finally:
                if not (self._staging / _JOURNAL).exists() and not commit.pending(self.folder):
                    shutil.rmtree(self._staging, ignore_errors=True)

    def resume(self, checkpoint: Checkpoint, fingerprint: resume.Fingerprints) -> set[int]:
        if checkpoint is not self._checkpoint:  # it has been downloaded since
            self._open(checkpoint)
        self._replaced()
        self._settings["model"] = resume.whole_source(checkpoint, fingerprint)
        if journal := self._earlier_journal():
            self._journal, self.target.types = journal, journal["types"]
        else:
            shutil.rmtree(self._staging, ignore_errors=True)
        # The last layer is done again, so that the head's stage always runs.
        return set(
            range(min(len(self._journal["records"]), checkpoint.config["num_hidden_layers"] - 1))
        )

    def records(self, layer: int) -> dict[str, Record]:
        return {name: Record(*values) for name, values in self._journal["records"][layer].items()}

    def begin(self) -> None:
        self._staging.mkdir(exist_ok=True)
        self._result = self._container.create(self._staging, self.target.types)

    def put(self, result: Result) -> None:
        self._container.put(result.slot, result.tensors)
        self._records[result.slot.name] = result.record

    def finish(self, stage: int) -> None:
        staged = self._staged()
        for path in staged:
            files.sync(path)
        self._journal["records"][stage : stage + 1], self._records = [self._records], {}
        sizes = {str(path.relative_to(self._staging)): path.stat().st_size for path in staged}
        self._journal |= {"settings": self._settings, "types": self.target.types, "files": sizes}
        with files.AtomicFile(self._staging / _JOURNAL, barrier=True) as file:
            file.write(files.json_bytes(self._journal))

    def complete(self) -> Path:
        return self._result

    def describe(self, verdict: Verdict, method: str) -> int:
        (self._staging / self._card).unlink(missing_ok=True)
        if self._standard.has_card:
            size, source = (
                sum(p.stat().st_size for p in self._staged()),
                card.provenance(self._checkpoint),
            )
            flags = "--model", source.base_model or source.name, "--format", self._standard.name
            text = card.model_card(
                self._checkpoint,
                format=self._standard.name,
                file_name=self._final().name,
                command=shlex.join(["effort", "convert", *flags, *self._flags]),
                size=size,
                bits=8 * size / parameters(self._checkpoint),
                kl=verdict.kl,
                top1=verdict.top1,
                method=method,
            )
            files.write_atomically(self._staging / self._card, text)
        return sum(path.stat().st_size for path in self._staged())

    def _final(self) -> Path:
        return self.folder / self._result.relative_to(self._staging)

    def publish(self, progress: Progress) -> list[Path]:
        names = [path.name for path in self._staging.iterdir() if not path.name.startswith(".")]
        old = [path.name for path in self._replaced()]
        if self._is_file:
            for name in names:
                (self._staging / name).replace(self.folder / name)
            (self._staging / _JOURNAL).unlink()
        else:
            for name in names:  # a folder cannot be renamed over one that has files
                if (self._staging / name).is_dir():
                    shutil.rmtree(self.folder / name, ignore_errors=True)
            commit.commit(self.folder, {}, names, discovery.weight_files(old))
        progress.say(f"ready: {self._final()}")
        return [self._final()]
