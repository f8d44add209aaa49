"""Reading what `split` is given: a model's shape, activation profiles, and counts of neurons."""

import io
import json
import pickle
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from effort import store
from effort.checkpoint import pickles
from effort.errors import EffortError
from effort.families import config as configs
from effort.io import files
from effort.io.arrays import F16
from effort.io.folders import Folder

_MAX_FILE_BYTES = 1 << 20
_PICKLE_START = b"\x80"
_PROFILE = re.compile(r"activation_([0-9]{1,9})\.pt")
INLINE_COUNTS = re.compile(r"[-+0-9.,\s\[\]]+")


class Neurons(NamedTuple):
    layers: int
    per_layer: int
    bytes_each: int  # a row of gate and of up, and a column of down


def neurons(folder: Folder, index: str | None) -> Neurons:
    """A model's feed-forward neurons, from its config alone."""
    if index is not None:
        config = store.read_index(folder.fetch(index))["metadata"]["config"]
    elif "config.json" in folder.names:
        config = files.read_json(folder.fetch("config.json"))
    elif "params.json" in folder.names:
        config = configs.from_params(files.read_json(folder.fetch("params.json")), folder.label)
    else:
        raise EffortError(f"{folder.label} has no config.json, params.json or bucket files")
    if not configs.is_built_in(config):  # other families have feed-forward layers of their own
        raise EffortError(
            f"{folder.label} is a {config.get('model_type')!r:.40} model, and split knows only "
            + ", ".join(configs.FAMILIES)
        )
    # PowerInfer's own models use ReLU, which does not convert but has the same shapes.
    config = configs.complete(config | {"hidden_act": "silu"}, folder.label)
    if configs.expert_count(config):
        raise EffortError(f"{folder.label} has experts, and the table holds one network per layer")
    size = 3 * config["hidden_size"] * F16.itemsize
    return Neurons(config["num_hidden_layers"], config["intermediate_size"], size)


def activations(folder: Path) -> list[np.ndarray]:
    """PowerInfer's profile: `activation_N.pt`, one vector for each layer."""
    matches = filter(None, map(_PROFILE.fullmatch, files.file_names(folder)))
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


def counts(argument: str) -> list[int]:
    """`--counts`: a list on the command line, in JSON, or as PowerInfer's solver pickles it."""
    if INLINE_COUNTS.fullmatch(argument):
        words = re.split(r"\s*,\s*|\s+", argument.strip("[], \t\n"))
        return _checked([int(n) if re.fullmatch("[0-9]{1,9}", n) else n for n in words], "--counts")
    path = files.expand(argument)
    if not path.is_file():
        raise EffortError(f"--counts takes a list such as 5,6,7 or a file, and {path} is neither")
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise EffortError(f"{path} is too large for a list of counts")
    data = path.read_bytes()
    is_pickle = data.startswith(_PICKLE_START) or path.suffix in (".pkl", ".pickle")
    try:
        values = _Unpickler(io.BytesIO(data)).load() if is_pickle else json.loads(data)
    except EffortError as error:
        raise EffortError(f"{path} {error}: save a plain list of numbers") from None
    except Exception:  # pickle has no one error for a damaged file
        raise EffortError(
            f"{path} is damaged, or is no list of numbers in JSON or a pickle"
        ) from None
    return _checked(values, str(path))


def _checked(values: Any, where: str) -> list[int]:
    if not isinstance(values, list | tuple):
        raise EffortError(f"{where} must hold a list with one count per layer, such as [5, 6, 7]")
    for layer, value in enumerate(values):
        if type(value) not in (int, float) or not 0 <= value < 2**31 or value % 1:
            small = isinstance(value, int) and abs(value) < 2**64
            plain = small or isinstance(value, str | float | None)  # others can print without end
            shown = f"{value!r:.40}" if plain else f"this {type(value).__name__}"
            raise EffortError(f"{where}: layer {layer} needs a whole number from 0, not {shown}")
    return [int(value) for value in values]


class _NumberType:
    """Stands in for the `numpy.dtype` of a pickled number."""

    def __init__(self, code: str, *_: object) -> None:
        self.code, self.order = code, "<"

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = ">" if state[1] == ">" else "<"


def _number(kind: _NumberType, data: bytes) -> object:
    if not re.fullmatch("[iuf][1248]", kind.code):
        raise ValueError("not a number")
    return np.frombuffer(data, kind.order + kind.code).item()


class _Unpickler(pickle.Unpickler):
    """The solver's counts are NumPy numbers. Those are rebuilt here, and nothing is imported."""

    def find_class(self, module: str, name: str) -> Any:
        stand_ins = {
            "numpy.dtype": lambda *arguments: _NumberType(*arguments),
            "numpy.core.multiarray.scalar": lambda *arguments: _number(*arguments),
            "numpy._core.multiarray.scalar": lambda *arguments: _number(*arguments),
            "_codecs.encode": lambda text, _: text.encode("latin-1"),  # protocol 2's bytes
        }  # fresh functions, since a pickle can set the attributes of what it is given
        if f"{module}.{name}" not in stand_ins:
            raise EffortError(f"names {module:.60}.{name:.60}, and loading it could run code")
        return stand_ins[f"{module}.{name}"]
