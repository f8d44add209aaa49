"""KTransformers' expert folders: one file for each layer, NUMA node, expert, matrix and part."""

import itertools
import re
from pathlib import Path

import numpy as np

from effort.errors import EffortError
from effort.io import files
from effort.io.arrays import Spec
from effort.io.tensorfile import Stored

_MATRICES = ("gate", "up", "down")
_PARTS = {"quant": "weight", "scale": "scale"}
_FILE = re.compile(r"INT4_(gate|up|down)_([0-9]{1,5})_(?:([0-9]{1,18})Byte_)?(quant|scale)_\.kt")


def _numbered(folder: Path, prefix: str) -> dict[int, Path]:
    matches = ((re.fullmatch(prefix + "([0-9]{1,5})", p.name), p) for p in folder.iterdir())
    return {int(match[1]): path for match, path in matches if match and path.is_dir()}


def holds_experts(folder: Path) -> bool:
    return folder.is_dir() and bool(_numbered(folder, "_layer_"))


def read(folder: Path) -> dict[str, Stored]:
    """Each file as a flat int8 tensor. Every layer must have every node and every expert."""
    layers = _numbered(folder, "_layer_")
    nodes = {layer: _numbered(path, "_numa_") for layer, path in layers.items()}
    found = {
        (layer, node, *key): tensor
        for layer in layers
        for node, path in nodes[layer].items()
        for key, tensor in _node_files(path).items()
    }
    if not found:
        raise EffortError(f"{folder} has no files like _layer_0/_numa_0/INT4_up_0_quant_.kt")
    node_count = 1 + max(node for layer in layers for node in nodes[layer])
    expert_count = 1 + max(key[2] for key in found)
    tensors = {}
    for layer, matrix, expert, node, part in itertools.product(
        sorted(layers), _MATRICES, range(expert_count), range(node_count), _PARTS
    ):
        tensor = found.get((layer, node, expert, matrix, part))
        if tensor is None:
            name = f"_numa_{node}/INT4_{matrix}_{expert}_{part}_.kt"
            raise EffortError(f"{layers[layer] / name} is missing")
        tensors[f"blk.{layer}.ffn_{matrix}_exps.{expert}.numa.{node}.{_PARTS[part]}"] = tensor
    return tensors


def _node_files(folder: Path) -> dict[tuple[int, str, str], Stored]:
    found: dict[tuple[int, str, str], Stored] = {}
    for match in filter(None, map(_FILE.fullmatch, sorted(files.file_names(folder)))):
        path, key = folder / match[0], (int(match[2]), match[1], match[4])
        files.refuse_lfs_pointer(path)
        size = path.stat().st_size
        if not size or size != int(match[3] or size):
            raise EffortError(f"{path} is cut short or damaged: it has {size} bytes")
        if key in found:
            raise EffortError(f"{path} and {found[key].path.name} are the same tensor: remove one")
        found[key] = Stored(path, 0, Spec(np.dtype("i1"), (size,)))
    return found
