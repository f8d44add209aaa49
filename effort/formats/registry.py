"""The formats that exist, and looking things up by format."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from effort.errors import EffortError
from effort.formats.base import Format
from effort.formats.fitted import Fitted
from effort.formats.fp16 import FP16
from effort.formats.planes import Planes
from effort.formats.q8 import Q8

Entry = TypeVar("Entry")

# Of several formats in one folder, the last is the one that the folder means.
FORMATS: dict[str, type[Format]] = {kind.name: kind for kind in (FP16, Q8, Planes, Fitted)}


def register(kind: type[Format]) -> None:
    if not kind.name.isalnum() or FORMATS.setdefault(kind.name, kind) is not kind:
        raise EffortError(f"a format needs a name of its own, in letters and digits: {kind.name!r}")


def newest_version() -> int:
    return max(kind.version for kind in FORMATS.values())


def most_ranks() -> int:
    return max(kind.all_ranks for kind in FORMATS.values())


def from_settings(settings: Mapping[str, Any]) -> Format:
    """The format whose `settings()` these are."""
    fields = dict(settings)
    name = fields.pop("format", None)
    if not isinstance(name, str) or name not in FORMATS:
        raise EffortError(f"the format {name!r:.40} is unknown to this effort: upgrade it")
    try:
        fmt = FORMATS[name](**fields)
    except TypeError:
        fmt = None
    if fmt is None or fmt.settings() != settings:
        raise EffortError(f"{name} cannot have the settings {fields!r:.100}")
    return fmt


class ByFormat(Generic[Entry]):
    """A back end's entry for each format, or base class of formats. `owner` names it in errors."""

    def __init__(self, owner: str, entries: Mapping[type[Format], Entry]) -> None:
        self.owner, self.entries = owner, dict(entries)

    def __getitem__(self, fmt: Format) -> Entry:
        for kind in type(fmt).__mro__:
            if kind in self.entries:
                return self.entries[kind]
        raise EffortError(f"{self.owner} does not know the format {fmt.name}")
