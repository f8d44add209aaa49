"""GPT4All's old file for Replit's code models, from an MPT-style checkpoint."""

import re
import struct
from collections.abc import Iterator
from functools import partial

import numpy as np

from effort.checkpoint import discovery, list_tensors
from effort.checkpoint.pickles import Pickled
from effort.errors import EffortError
from effort.exchange import streams
from effort.exchange.destination import Destination
from effort.io import files
from effort.io.arrays import BF16, F16, F32, Spec, cast
from effort.io.folders import Folder
from effort.io.progress import Progress
from effort.io.tensorfile import DTYPE_NAMES, Stored
from effort.text import spiece

MAGIC = 0x7265706C
_DIMENSIONS = ("vocab_size", "max_seq_len", "d_model", "n_heads", "n_layers")
_TYPES = {F32: 0, F16: 1}
_BLOCK = re.compile(r"(?:^|\.)blocks\.([0-9]{1,9})\.")


def export(folder: Folder, dtype: np.dtype, out: Destination, progress: Progress) -> int:
    found = discovery.discover(folder)
    if found.config is None:
        raise EffortError(f"{folder.label} is GGUF, not an MPT-style checkpoint")
    dimensions = _dimensions(folder, found.config)
    header = struct.pack("<7i", MAGIC, *dimensions.values(), _TYPES[dtype])
    header += _vocabulary(folder, dimensions["vocab_size"])
    folder.fetch_all(found.shards)
    tensors = list_tensors(folder, found.shards)
    _check(tensors, dimensions)
    progress.say(f"source: {folder.label}, a checkpoint")

    parts = {}
    for name, tensor in tensors.items():
        shape = tuple(size for size in tensor.spec.shape if size != 1)
        stored = dtype if len(shape) == 2 and name.endswith(".weight") else F32
        text = name.encode()
        numbers = len(shape), len(text), _TYPES[stored], *reversed(shape)
        parts[name] = [
            streams.literal(struct.pack(f"<{len(numbers)}i", *numbers) + text),
            streams.Stream(Spec(stored, shape), partial(_pieces, name, tensor, stored)),
        ]
    return streams.write_file(out, header, parts, progress)


def _dimensions(folder: Folder, name: str) -> dict[str, int]:
    path = folder.fetch(name)
    config = files.read_json(path)
    for key in _DIMENSIONS:
        if type(config.get(key)) is not int or not 0 < config[key] < 2**31:
            raise EffortError(f"{path} is not an MPT-style config: it needs a whole number {key}")
    return {key: config[key] for key in _DIMENSIONS}


def _vocabulary(folder: Folder, size: int) -> bytes:
    if "spiece.model" not in folder.names:
        raise EffortError(f"{folder.label} has no spiece.model, which a Replit file needs")
    pieces = spiece.read(folder.fetch("spiece.model")).pieces
    if len(pieces) != size:  # the file has no count of its own, so a reader would lose its place
        raise EffortError(f"spiece.model has {len(pieces)} pieces, but vocab_size is {size}")
    encoded = ((piece.text.encode(), piece.score) for piece in pieces)
    return b"".join(struct.pack(f"<i{len(t)}sf", len(t), t, score) for t, score in encoded)


def _check(tensors: dict[str, Stored | Pickled], dimensions: dict[str, int]) -> None:
    table = dimensions["vocab_size"], dimensions["d_model"]
    for name, tensor in tensors.items():
        dtype, shape = tensor.spec
        if dtype not in (BF16, F16, F32):
            raise EffortError(f"{name} is {DTYPE_NAMES[dtype]}, and must be BF16, F16 or F32")
        if name.endswith("wte.weight") and shape != table:
            raise EffortError(f"{name} has shape {list(shape)}, but the config needs {list(table)}")
    blocks = {int(match[1]) for name in tensors if (match := _BLOCK.search(name))}
    if len(blocks) != dimensions["n_layers"]:
        raise EffortError(
            f"the config says {dimensions['n_layers']} layers, but the checkpoint has {len(blocks)}"
        )


def _pieces(name: str, tensor: Stored | Pickled, dtype: np.dtype) -> Iterator[np.ndarray]:
    return (cast(piece, dtype, name) for piece in streams.flat_pieces(tensor))
