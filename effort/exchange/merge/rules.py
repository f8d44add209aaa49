"""What bucket and plain folders share: patterns."""

import fnmatch
from collections.abc import Iterable

from effort.errors import EffortError


def matching(pattern: str, names: Iterable[str], where: str) -> list[str]:
    names = list(names)
    if matches := [name for name in names if fnmatch.fnmatchcase(name, pattern)]:
        return matches
    example = f", whose names look like {names[-1]}" if names else ""
    raise EffortError(f"'{pattern}' matches no tensor in {where}{example}")
