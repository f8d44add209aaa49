"""PowerInfer's activation profiles: `activation_N.pt`, one vector per layer."""

import re
from pathlib import Path

import numpy as np

from effort.checkpoint import pickles
from effort.errors import EffortError
from effort.io import files

_NAME = re.compile(r"activation_([0-9]{1,9})\.pt")


def read(folder: Path) -> list[np.ndarray]:
    matches = filter(None, map(_NAME.fullmatch, files.file_names(folder)))
    numbered = sorted((int(match[1]), match[0]) for match in matches)
    if not numbered:
        raise EffortError(f"{folder} holds no activation_N.pt files")
    for layer, (number, name) in enumerate(numbered):
        if number < layer:
            raise EffortError(f"{folder} has two files for layer {number}, such as {name}")
        if number > layer:
            raise EffortError(f"{folder / f'activation_{layer}.pt'} is missing")
    return [_vector(folder / name) for _, name in numbered]


def _vector(path: Path) -> np.ndarray:
    loaded = pickles.load(path)
    import torch

    plain = isinstance(loaded, torch.Tensor) and loaded.layout == torch.strided
    if not plain or loaded.is_complex() or loaded.is_quantized or loaded.is_meta:
        raise EffortError(f"{path} must hold one tensor of real numbers")
    if not loaded.numel() or loaded.squeeze().ndim > 1:
        raise EffortError(f"{path} has shape {list(loaded.shape)}, and must hold one vector")
    vector = loaded.detach().reshape(-1).double().numpy()
    if not np.isfinite(vector).all() or vector.min() < 0:
        raise EffortError(f"{path} holds a NaN, an infinity or a negative activity")
    return vector
