"""A LoRA adapter that mlx-lm trained, on a loaded model. All of it applies, or it is refused."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers

from effort.errors import EffortError
from effort.io import files, tensorfile
from effort.io.arrays import BF16, F16, F32, to_float32
from effort.io.folders import PathLike

CONFIG, WEIGHTS = "adapter_config.json", "adapters.safetensors"
MAX_RANK = 1 << 16
_FUSE = "fuse it into the source checkpoint, and convert that"


@dataclass
class Adapter:
    folder: Path
    layers: int  # counted from the last. 0 or less is all
    settings: dict[str, Any]
    weights: dict[str, np.ndarray]

    def apply(self, model: Any) -> None:
        modules = [name for owner in (model, *model.layers) for name, _ in owner.named_modules()]
        for key in self.settings.get("keys") or ():
            if key not in modules:
                raise EffortError(f"{self.folder / CONFIG}: the model has no layer {key!r:.80}")
        try:
            linear_to_lora_layers(model, self.layers, self.settings)
        except ValueError as error:
            raise EffortError(f"{self.folder / CONFIG} does not fit the model: {error}") from None
        parameters = dict(tree_flatten(model.parameters()))
        wanted = {n: p.shape for n, p in parameters.items() if n.endswith((".lora_a", ".lora_b"))}
        found = {name: weight.shape for name, weight in self.weights.items()}
        for name in [*found, *wanted]:
            if found.get(name) != wanted.get(name):
                has, needs = (list(s[name]) if name in s else "absent" for s in (found, wanted))
                raise EffortError(
                    f"{self.folder / WEIGHTS} does not fit the model: {name} is {has} in the "
                    f"file, and {needs} in the layers that {CONFIG} adapts"
                )
        model.load_weights([(n, mx.array(w)) for n, w in self.weights.items()], strict=False)
        model.eval()


def read(path: PathLike) -> Adapter:
    """Before the model is loaded, so that a refusal is quick."""
    folder = files.expand(path)
    if (folder / "adapter_model.safetensors").exists() and not (folder / WEIGHTS).exists():
        raise EffortError(f"{folder} holds a PEFT adapter, not one of mlx-lm's: {_FUSE}")
    for name in (CONFIG, WEIGHTS):
        if not (folder / name).is_file():
            raise EffortError(f"{folder} is not an adapter folder: it has no {name}")
    config = files.read_json(folder / CONFIG)
    if (kind := config.get("fine_tune_type", "lora")) != "lora":
        raise EffortError(f"{folder / CONFIG}: fine_tune_type is {kind!r:.60}, not lora: {_FUSE}")
    layers = config.get("num_layers", config.get("lora_layers"))  # as older releases call it
    if type(layers) is not int:
        raise EffortError(f"{folder / CONFIG}: num_layers must be a whole number")
    if config.get("use_dora"):  # likewise
        raise EffortError(f"{folder / CONFIG}: use_dora is set, and only LoRA runs: {_FUSE}")
    settings = _settings(config.get("lora_parameters"), folder / CONFIG)
    return Adapter(folder, layers, settings, _weights(folder / WEIGHTS))


def _settings(given: Any, path: Path) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise EffortError(f"{path} has no lora_parameters")
    if unknown := sorted(given.keys() - {"rank", "scale", "dropout", "keys"}):
        raise EffortError(
            f"{path}: {unknown[0]!r:.60} in lora_parameters would be ignored: remove it, and "
            "make sure that scale is the whole factor on the adapter's output"
        )
    rank, scale, keys = given.get("rank"), given.get("scale"), given.get("keys")
    if type(rank) is not int or not 0 < rank <= MAX_RANK:
        raise EffortError(f"{path}: rank must be a whole number from 1 to {MAX_RANK}")
    if not isinstance(scale, int | float) or not abs(scale) < math.ldexp(1, 64):
        raise EffortError(f"{path}: scale must be a number")
    if not (keys is None or isinstance(keys, list)):
        raise EffortError(f"{path}: keys must be a list of layer names")
    return {"rank": rank, "scale": float(scale), "keys": keys, "dropout": 0.0}


def _weights(path: Path) -> dict[str, np.ndarray]:
    weights = {}
    for name, tensor in tensorfile.read_header(path).tensors.items():
        if tensor.spec.dtype not in (BF16, F16, F32):
            raise EffortError(f"{path}: {name} must be BF16, F16 or F32")
        weights[name] = to_float32(tensor.read())
        if not np.isfinite(weights[name]).all():
            raise EffortError(f"{path}: {name} holds a NaN or an infinity")
    if not weights:
        raise EffortError(f"{path} holds no tensors")
    return weights
