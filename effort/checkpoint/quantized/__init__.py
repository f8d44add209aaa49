"""Safetensors checkpoints whose weights are quantized, as the config's settings describe them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from effort.checkpoint.quantized import fp8, mlx_folder, mxfp4
from effort.checkpoint.quantized.tensor import Quantized
from effort.errors import EffortError
from effort.families.values import Config
from effort.io.tensorfile import Stored

if TYPE_CHECKING:
    from effort.checkpoint.weights import Tensor

_KEYS = ("quantization", "quantization_config")
_CONTAINERS: dict[str, Callable[[dict[str, Stored], Config], dict[str, Quantized]]] = {
    "MLX": mlx_folder.take,
    "FP8": fp8.take,
    "MXFP4": mxfp4.take,
}
_METHODS = dict.fromkeys(("fp8", "fp8_e4m3", "fbgemm_fp8", "mxfp8"), "FP8") | {"mxfp4": "MXFP4"}


@dataclass(frozen=True)
class Quantization:
    container: str
    settings: Config

    def decoded(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """With one tensor in place of each quantized one's parts."""
        stored = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Stored)}
        pickled = {name: tensor for name, tensor in tensors.items() if name not in stored}
        found = _CONTAINERS[self.container](stored, self.settings)
        return {**pickled, **stored, **found}


def split_config(raw: Config, where: str) -> tuple[Config, Quantization | None]:
    """The config of the model that the weights decode to, and how they are quantized."""
    plain = {key: value for key, value in raw.items() if key not in _KEYS}
    found = None
    if isinstance(raw.get("text_config"), dict):
        plain["text_config"], found = split_config(raw["text_config"], where)
    if settings := next(filter(None, map(raw.get, _KEYS)), None):
        if not isinstance(settings, dict):
            raise EffortError(f"{where}: the quantization settings must be a JSON object")
        found = Quantization(_container(settings, where), settings)
    return plain, found


def _container(settings: Config, where: str) -> str:
    method = str(settings.get("quant_method") or settings.get("qformat_weight") or "").lower()
    if not method and "bits" in settings:
        return "MLX"
    if method in _METHODS:
        return _METHODS[method]
    if method in ("compressed-tensors", "modelopt"):
        kind = str(settings.get("format") or settings.get("quant_algo"))
        if settings.get("transform_config"):  # the weights are rotated, and their inputs must be
            kind = "transform_config"
        if kind in ("float-quantized", "naive-quantized", "mxfp8-quantized", "FP8"):
            return "FP8"
        method += f" {kind}"
    raise EffortError(
        f"{where} describes weights quantized with {method.upper() or 'an unnamed method':.60}: "
        "use the full-precision checkpoint, or an FP8, MLX or GGUF one"
    )
