"""The writer of a fit into buckets: a shard for each layer, as soon as the layer is coded."""

from __future__ import annotations

import contextlib
import json
import math
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from effort.backends import Encoder
from effort.checkpoint import Checkpoint
from effort.errors import EffortError, NonFiniteError
from effort.families.layout import Slot
from effort.formats import Fitted, Format
from effort.io import commit, files, tensorfile
from effort.io.arrays import Spec
from effort.io.progress import Progress
from effort.io.tensorfile import Digest, Header
from effort.pipeline import plan, resume, stream
from effort.pipeline.bucket_folder import BucketFolder, TokenizerCheck
from effort.pipeline.plan import Output
from effort.pipeline.sizes import Sizes
from effort.quantize.codebooks.buckets import Buckets
from effort.quantize.divergence import Verdict
from effort.quantize.fit import Record, Result, Target

# In a shard's header: its matrices' records, and a checksum of the whole source.
_RECORDS, _MODEL = "records", "model"


@dataclass(frozen=True)
class FitOutput(Output):
    """Its matrices' shapes are known only once they are fitted."""

    budget: int  # bytes of matrices
    weights: int
    calibration: resume.Calibration
    model: str | None = None  # the source's checksum, once it has been read

    @property
    def settings(self) -> dict[str, Any]:
        size = {"format": Fitted.name, "bits": round(self.bits, 4), "budget": self.budget}
        return size | self.calibration.settings | {"encoder_revision": Fitted.revision}

    @property
    def bits(self) -> float:
        return 8 * self.budget / self.weights

    @property
    def ranked(self) -> dict[str, int]:
        return {}

    def shard_size(self, layer: int) -> int:
        """If all the layers had the same bits."""
        weights = sum(math.prod(slot.shape) for slot in self.slots(layer) if slot.bucketed)
        return super().shard_size(layer) + int(weights * self.bits / 8)

    def expects(self, header: Header, layer: int) -> bool:
        plain = {k: v for k, v in header.metadata.items() if k not in (_RECORDS, _MODEL)}
        same_tensors = header.tensors.keys() == self.specs(layer).keys()
        same_model = self.model in (None, header.metadata.get(_MODEL))
        return (
            _RECORDS in header.metadata and same_tensors and same_model and self.has_metadata(plain)
        )

    def matrices_in(self, shards: Mapping[int, Header]) -> dict[Slot, Format]:
        depths = {slot: shards[slot.layer].tensors[f"{slot.name}.depths"] for slot in self.matrices}
        return {slot: Fitted.of_depths(tensor.read()) for slot, tensor in depths.items()}

    def unfinished_shards(self) -> Iterator[Header]:
        """The sound shards of a fit that was stopped, whatever its settings."""
        for path in map(self.shard_path, self.layers):
            with contextlib.suppress(EffortError, FileNotFoundError):
                header = tensorfile.read_header(
                    commit.staged(path) if self.index_path.exists() else path
                )
                if "settings" in header.metadata and not header.fails_checksum():
                    yield header


class WaitingShard:
    """A shard's matrices, in a nameless file: its header comes first, and needs their shapes."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.specs: dict[str, Spec] = {}
        self.records: dict[str, Record] = {}

    def add(self, result: Result) -> None:
        self.records[result.slot.name] = result.record
        for part, array in result.tensors.items():
            self.specs[f"{result.slot.name}.{part}"] = Spec(array.dtype, array.shape)
            self._file.write(tensorfile.as_bytes(array).data)

    def copy_to(self, writer: tensorfile.Writer) -> None:
        self._file.seek(0)
        for name, spec in self.specs.items():
            for start in range(0, spec.nbytes, plan.PIECE_BYTES):
                piece = self._file.read(min(plan.PIECE_BYTES, spec.nbytes - start))
                writer.append(name, np.frombuffer(piece, spec.dtype))
        self._file.seek(0)
        self._file.truncate()
        self.specs, self.records = {}, {}


class BucketFit(BucketFolder):
    """The first shard has the head, and is written last. So a resumed fit does layer 0 again."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        out: Path,
        budget: int,
        calibration: resume.Calibration,
        encoder: Encoder,
        check_tokenizer: TokenizerCheck,
        force: bool,
    ) -> None:
        self._sizes, self._encoder = Sizes.of(checkpoint.config), encoder
        described = budget, self._sizes.weights, calibration
        self._output = FitOutput(out, checkpoint.config, Fitted(), False, *described)
        self.target, self.bits = Target(Buckets(), budget), self._output.bits
        super().__init__(checkpoint, [self._output], check_tokenizer, force)
        self._others()

    def _others(self) -> list[Header]:
        """An unfinished fit may be hours of work, so one that cannot go on is not just dropped."""
        ours, found = self._output.settings | {_MODEL: self._output.model}, []
        for header in self._output.unfinished_shards():
            theirs = json.loads(header.metadata["settings"]) | {_MODEL: header.metadata.get(_MODEL)}
            if resume.is_other_fit(self.folder, theirs, ours, self._force):
                found.append(header)
        return found

    def plan(self, progress: Progress) -> int:
        needed, sizes = super().plan(progress), self._sizes
        disk = sum(map(self._output.shard_size, self.layers)) + sum(
            map(len, self._small().values())
        )
        progress.say(
            f"size: {self.bits:.2f} bits per weight, "
            f"{files.size_text(sizes.dense + self.target.budget)} in memory, "
            f"{files.size_text(disk)} on disk with the embeddings, which are not loaded"
        )
        return needed

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with (
            super().locked(),
            tempfile.TemporaryFile(dir=self.folder) as first,
            tempfile.TemporaryFile(dir=self.folder) as current,
        ):
            self._first, self._current = WaitingShard(first), WaitingShard(current)
            yield

    def resume(self, checkpoint: Checkpoint, fingerprint: resume.Fingerprints) -> set[int]:
        """Each layer's share depends on those before it, so only an unbroken run is kept."""
        model = resume.whole_source(checkpoint, fingerprint)
        self._output, self._fingerprint = replace(self._output, model=model), fingerprint
        others, self.outputs = self._others(), [self._output]
        found, count = super().resume(checkpoint, fingerprint), len(self.layers)
        for header in others:
            header.path.unlink()
        missing = [n for n in (*range(1, count), 0) if n not in found]
        self.is_finished = not missing
        return set(range(1, missing[0] or count)) if missing else found

    def records(self, layer: int) -> dict[str, Record]:
        found = json.loads(self.surveys[0].shards[layer].metadata[_RECORDS])
        return {name: Record(*values) for name, values in found.items()}

    def begin(self) -> None:
        self.surveys[0].destination(0).parent.mkdir(exist_ok=True)

    def put(self, result: Result) -> None:
        (self._current if result.slot.layer else self._first).add(result)

    def finish(self, stage: int) -> None:
        if stage:
            layer = stage % len(self.layers)
            self.surveys[0].shards[layer] = self._write(
                layer, self._current if layer else self._first
            )

    def _write(self, layer: int, shard: WaitingShard) -> Header:
        survey, output = self.surveys[0], self.outputs[0]
        dense = {s.name: Spec(s.dtype, s.shape) for s in output.slots(layer) if not s.bucketed}
        metadata = output.shard_metadata(self._fingerprint(layer))
        metadata |= {_RECORDS: json.dumps(shard.records), _MODEL: str(self._output.model)}
        with tensorfile.Writer(
            survey.destination(layer), dense | shard.specs, metadata, {}
        ) as file:
            for piece in plan.pieces(self._checkpoint, layer):
                if piece.slot.name in dense:
                    try:
                        values = stream.dense(
                            self._encoder, piece.slot, piece.read(np.empty, Digest())
                        )
                    except NonFiniteError:
                        raise NonFiniteError(piece.weight.source_name) from None
                    file.append(piece.slot.name, values)
            shard.copy_to(file)
        return file.header()

    def complete(self) -> Path:
        self.commit()
        return self._output.index_path

    def describe(self, verdict: Verdict, method: str) -> int:
        small = (self.folder / name for name in self.commit().records)
        shards = map(self._output.shard_path, self.layers)
        return sum(path.stat().st_size for path in (*small, *shards, self._output.index_path))
