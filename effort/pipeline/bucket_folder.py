"""The writer of a bucket folder, which may get several formats at once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from effort import store
from effort.checkpoint import Checkpoint
from effort.errors import EffortError
from effort.families import companions
from effort.families.config import Config
from effort.formats.registry import FORMATS
from effort.io import commit, files
from effort.io.folders import Folder
from effort.io.progress import Progress
from effort.pipeline import plan, publish, resume, small
from effort.pipeline.plan import Output
from effort.store.seal import CONFIG
from effort.writers import card

TokenizerCheck = Callable[[Folder, Config], object]


class BucketFolder:
    """After `resume`, each of `surveys` has the shards that are kept. A method adds the others."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        outputs: list[Output],
        check_tokenizer: TokenizerCheck,
        force: bool,
        layers: range | None = None,
    ) -> None:
        every, self.folder = outputs[0].layers, outputs[0].folder
        self.outputs, self.layers = outputs, every if layers is None else layers
        self.surveys: list[resume.Survey] = []
        self._checkpoint, self._force, self._publishes = checkpoint, force, layers is None
        self._committed: small.Plan | None = None
        if not self.layers or self.layers[0] not in every or self.layers[-1] not in every:
            raise EffortError(f"the model has layers 0-{every[-1]}, and --layers goes past them")
        for output in outputs:
            plan.check_shapes(checkpoint, output)
        resume.check_owner(checkpoint, outputs, force)
        for output in () if force else outputs:
            resume.check_settings(output)
        self._shared = resume.shares_source(self.folder, checkpoint)
        self._beside = companions.read(checkpoint.folder)
        self._assumed = {} if self._shared else small.inherited(self.folder, self._small(), force)
        if self._publishes:
            config = checkpoint.config
            small.try_out(self.folder, self._plan(), lambda found: check_tokenizer(found, config))

    def _small(self) -> dict[str, bytes]:
        return self._beside | {CONFIG: files.json_bytes(self._checkpoint.config)}

    def _plan(self) -> small.Plan:
        return small.plan(self.folder, self._small(), self._assumed, self._shared, self._force)

    def plan(self, progress: Progress) -> int:
        for output in self.outputs:
            size = files.size_text(sum(map(output.shard_size, self.layers)))
            shards = f"{output.format.name}, {len(self.layers)} shards"
            progress.say(f"output: {shards}, {size}, in {self.folder}")
        plan.warn_of_wasted_bits(self._checkpoint, max(o.bits for o in self.outputs), progress)
        return sum(resume.least_bytes_to_write(output, self.layers) for output in self.outputs)

    def locked(self) -> contextlib.AbstractContextManager[None]:
        return commit.writing(self.folder)

    def resume(self, checkpoint: Checkpoint, fingerprint: resume.Fingerprints) -> set[int]:
        # A stored head may have untied the config.
        self.outputs = [replace(output, config=checkpoint.config) for output in self.outputs]
        self._checkpoint = checkpoint
        resume.check_owner(checkpoint, self.outputs, self._force)
        resume.check_other_formats(self.outputs, self.layers, fingerprint)
        publish.recover(self.outputs, self.layers)
        self.surveys = [
            resume.survey(o, self.layers, fingerprint, self._force) for o in self.outputs
        ]
        return set.intersection(*(set(survey.shards) for survey in self.surveys))

    def commit(self) -> small.Plan:
        """Write the indexes and the small files, once."""
        if self._committed is None:
            folder, precision = self._checkpoint.folder, self._checkpoint.precision
            source: dict[str, Any] = {"repository": folder.repository, "revision": folder.revision}
            source |= card.provenance(self._checkpoint)._asdict() | {
                "dtype": self._checkpoint.dtype
            }
            if precision:
                source["precision"] = precision._asdict()
            planned = self._plan()  # again: time has passed
            publish.publish(self.surveys, source, planned, self._force)
            self._committed = planned
        return self._committed

    def publish(self, progress: Progress) -> list[Path]:
        if not self._publishes:
            progress.say("gather all the shards in one folder, and run this without --layers")
            return []
        for remark in self.commit().remarks(self.folder):
            progress.warn(remark)
        for output in self.outputs:
            progress.say(f"ready: {output.index_path}")
        folder = Folder(self.folder)
        default = [kind for kind in FORMATS if kind in store.kinds_in(folder)][-1]
        if all(output.format.name != default for output in self.outputs):
            progress.warn(
                f"{self.folder} also holds {default} files, and runs those: "
                f"to run these, name {self.outputs[-1].index_path}"
            )
        if not companions.has_tokenizer(folder):
            label = self._checkpoint.folder.label
            progress.warn(f"{label} has no tokenizer: put one in {self.folder} to run the model")
        return [output.index_path for output in self.outputs]
