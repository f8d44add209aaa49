"""Combining the tensors of several folders into one."""

import fnmatch
from collections.abc import Collection

from effort.errors import EffortError


def matching(pattern: str, names: Collection[str], where: str) -> list[str]:
    """The names that a glob matches. It must match one."""
    if matches := [name for name in names if fnmatch.fnmatchcase(name, pattern)]:
        return matches
    example = f", whose names look like {[*names][-1]}" if names else ""
    raise EffortError(f"'{pattern}' matches no tensor in {where}{example}")
