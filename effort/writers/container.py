"""What a standard format must offer for a fit to be written into it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from effort.families.layout import Slot
from effort.io.arrays import Tensors
from effort.quantize.codebooks import Unit


class Container(Protocol):
    """A model's files, laid out before any matrix is coded, and then filled in place.

    Making one reads no weights, and refuses a model that the format cannot hold.
    """

    fixed_bytes: int  # at most: all but the units' packed bytes, whichever types they get

    @property
    def units(self) -> Sequence[Unit]:
        """Of the matrices that the format can quantize."""

    def create(self, folder: Path, types: Mapping[str, str]) -> Path:
        """Write all but the units into `folder`, and return what a runtime is pointed to.

        `types` has each unit's type, by name. Called again, it keeps what `put` has written.
        """

    def put(self, slot: Slot, packed: Tensors) -> None:
        """Write one matrix into its place. Its rows are in the slot's order."""
