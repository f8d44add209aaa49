"""A large head's rows wait on disk, since none is whole before the last band is encoded."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from effort.backends import Encoder
from effort.formats import Format
from effort.io.arrays import Shape
from effort.pipeline.bands import Bands

MOST_IN_MEMORY = 128 << 20
PIECE_BYTES = 8 << 20


class Spool:
    """An array that is assigned its columns from left to right, and then gives its rows."""

    def __init__(self, like: np.ndarray, folder: Path) -> None:
        self._height, self._row_bytes, self._dtype = len(like), like[0].nbytes, like.dtype
        # It has no name, so nothing is left behind. `pieces` closes it.
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._bands: list[tuple[int, int]] = []  # each one's place in the file, and its width

    def __setitem__(self, _: object, band: np.ndarray) -> None:
        self._bands.append((self._file.tell(), band.shape[1]))
        self._file.write(np.ascontiguousarray(band).data)

    def pieces(self) -> Iterator[np.ndarray]:
        step = max(PIECE_BYTES // self._row_bytes, 1)
        with self._file:
            for start in range(0, self._height, step):
                count = min(step, self._height - start)
                yield np.hstack([self._read(*band, start, count) for band in self._bands])

    def _read(self, place: int, width: int, start: int, count: int) -> np.ndarray:
        row = width * self._dtype.itemsize
        self._file.seek(place + start * row)
        return np.frombuffer(self._file.read(count * row), self._dtype).reshape(count, width)


class SpooledBands(Bands):
    """`add` may give a `Spool` in place of a tensor."""

    def __init__(self, encoder: Encoder, fmt: Format, shape: Shape, folder: Path) -> None:
        super().__init__(encoder, fmt, shape)
        whole: dict[str, Any] = self._whole  # untouched so far, so it takes no memory
        for part in fmt.row_parts:
            if whole[part].nbytes > MOST_IN_MEMORY:
                whole[part] = Spool(whole[part], folder)
