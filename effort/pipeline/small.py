"""What a conversion does with each small file: write it, leave it, or remove it.

Effort replaces only what it wrote. When such a file has changed, damage cannot be told from an
edit, so a copy is kept.
"""

import contextlib
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from effort import store
from effort.errors import EffortError
from effort.families import companions, filenames
from effort.io.folders import Folder
from effort.store import records, seal
from effort.store.seal import CONFIG, FileRecord

COPIES = "effort-replaced"


@dataclass
class Plan:
    records: dict[str, FileRecord] = field(default_factory=dict)
    writes: dict[str, bytes] = field(default_factory=dict)
    removals: list[str] = field(default_factory=list)
    copies: dict[str, bytes] = field(default_factory=dict)  # of what is about to be lost
    foreign: list[str] = field(default_factory=list)  # the user's, in place of the source's
    stale: list[str] = field(default_factory=list)  # effort's, from an earlier source

    def remarks(self, out: Path) -> list[str]:
        return [
            *(
                f"kept your own {out / n}: delete it to get the source's files"
                for n in self.foreign
            ),
            *(f"{out / n} is not the source's any more: --force renews it" for n in self.stale),
            *(
                f"{out / name} had changed: its contents are now in {copy_name(name, data)}"
                for name, data in self.copies.items()
            ),
        ]


def copy_name(name: str, data: bytes) -> str:
    return f"{COPIES}/{seal.checksum(name, data)[:8]}-{name}"


def inherited(out: Path, source: Mapping[str, bytes], force: bool) -> dict[str, FileRecord]:
    """Whose the files are, where no index says: it is the first release's, damaged or gone.

    Beside bucket files, one that equals the source's is effort's. Beside an index, so is one that
    cannot be read, and with `force` any, unless the source leaves the tokenizer to the user.
    """
    if not out.is_dir():
        return {}
    folder, found = Folder(out), {}
    indexed = bool(store.kinds_in(folder))
    if not indexed and not any(store.shards_in(folder, kind) for kind in filenames.kinds()):
        return {}
    renewing = force and not source.keys().isdisjoint(companions.TOKENIZERS)
    for name, have in _read(folder).items():
        record = seal.record(name, source.get(name, b""), written=True)
        if record["checksum"] == seal.checksum(name, have):
            found[name] = record
        elif indexed and name == CONFIG and not force:
            found[name] = seal.record(name, have, written=True)
        elif indexed and (renewing or name == CONFIG or not _is_readable(folder.fetch(name))):
            found[name] = record
    return found


def plan(
    out: Path,
    source: Mapping[str, bytes],
    assumed: Mapping[str, FileRecord],
    shared: bool,
    force: bool,
) -> Plan:
    """`source` has the files that a new folder would get. `shared`: `out` is the source's own."""
    made, present, known = Plan(), {}, None
    if out.is_dir():
        present, known = _read(Folder(out)), records.read(Folder(out))
    whose = assumed if known is None else known
    for name in seal.SMALL_FILES:
        have, new, recorded = present.get(name), source.get(name), whose.get(name)
        old_sum, new_sum = (d if d is None else seal.checksum(name, d) for d in (have, new))
        changed = recorded is not None and recorded["checksum"] != old_sum
        ours = have is None or (recorded is not None and recorded["written"])
        if changed and not force and (new is None or not ours):
            raise seal.changed(out / name, mendable=False)
        if ours and old_sum != new_sum and (have is None or changed or force):
            if have is not None and changed:
                made.copies[name] = have
            if new is None:
                made.removals.append(name)
            else:
                made.writes[name], made.records[name] = new, seal.record(name, new, True)
        elif have is not None and (ours or name != CONFIG):  # no run reads a user's config.json
            made.records[name] = seal.record(name, have, ours)
            if old_sum != new_sum and not shared and name != CONFIG:
                (made.stale if ours else made.foreign).append(name)
    return made


def _read(folder: Folder) -> dict[str, bytes]:
    """By asking for each: on a Mac, `Tokenizer.json` answers to the name too."""
    paths = {name: folder.fetch(name) for name in seal.SMALL_FILES}
    return {name: p.read_bytes() for name, p in paths.items() if p.exists() or p.is_symlink()}


def _is_readable(path: Path) -> bool:
    with contextlib.suppress(EffortError):
        seal.check_readable(path)
        return True
    return False


def try_out(out: Path, made: Plan, load: Callable[[Folder], object]) -> None:
    """Refuse a user's own files with which the model could not run."""
    if not made.foreign or made.records.keys().isdisjoint(companions.TOKENIZERS):
        return
    present = _read(Folder(out))
    with tempfile.TemporaryDirectory() as scratch:
        for name in made.records:
            Path(scratch, name).write_bytes((present | made.writes)[name])
        try:
            load(Folder(Path(scratch)))
        except EffortError as error:
            cause = str(error).replace(scratch, str(out))
            raise EffortError(
                f"{out} holds your own {', '.join(made.foreign)}, with which the model could not "
                f"run ({cause}): move it away, or choose another folder with --out"
            ) from None
