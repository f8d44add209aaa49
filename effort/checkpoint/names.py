"""Matching a checkpoint's tensors to the model's slots, whichever way they were saved."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from effort.checkpoint.pickles import Pickled
from effort.errors import EffortError
from effort.io.arrays import BF16, F16, F32, Allocate, Shape
from effort.io.tensorfile import DTYPE_NAMES, Digest, Stored, as_bytes
from effort.models import layout
from effort.models.config import Config, expert_count

_RENAMES = (
    (re.compile(r"^(language_model\.model|model\.language_model)\."), "model."),
    (re.compile(r"^language_model\.lm_head\."), "lm_head."),
    (re.compile(r"^(?=(layers|embed_tokens|norm)\.)"), "model."),
    (re.compile(r"\.mlp\.gate\.weight$"), ".block_sparse_moe.gate.weight"),
)
_CACHES = re.compile(r".*rotary_emb\.(inv_freq|cos_cached|sin_cached)|rope\.freqs")
_VISION = re.compile(
    r"(?:model\.)?(vision_tower|multi_modal_projector|vision_encoder|vision_language_adapter"
    r"|patch_merger|pre_mm_projector_norm)\."
)
_QUANTIZED = re.compile(r".*\.(qweight|qzeros|scales|weight_scale(_inv)?|weight_packed|SCB)")
_LAYER = re.compile(r"(?:model\.)?layers\.([0-9]{1,9})\.")
_EXPERT = re.compile(r".*\.experts\.([0-9]{1,9})\.")
_FUSED = re.compile(r"(model\.layers\.[0-9]+)\.mlp\.experts\.(gate_up_proj|down_proj)")


@dataclass(frozen=True)
class Weight:
    """A slot's data in a checkpoint. It reads in Hugging Face's row order."""

    source_name: str
    tensor: Stored | Pickled
    interleaved_heads: int = 0

    def rows(self, start: int, stop: int) -> Weight:
        """Not for q and k in Mistral's layout, which are read whole."""
        return replace(self, tensor=self.tensor.rows(start, stop))

    def read(self, allocate: Allocate = np.empty, digest: Digest | None = None) -> np.ndarray:
        if not self.interleaved_heads:
            return self.tensor.read(allocate, digest)
        dtype, shape = self.tensor.spec
        heads, pairs = self.interleaved_heads, shape[0] // self.interleaved_heads // 2
        array = allocate(shape, dtype)
        paired = as_bytes(self.tensor.read()).reshape(heads, pairs, 2, -1)
        as_bytes(array).reshape(heads, 2, pairs, -1)[:] = paired.swapaxes(1, 2)
        if digest is not None:
            digest.update(as_bytes(array).data)
        return array


def match(
    config: Config, tensors: Mapping[str, Stored | Pickled], mistral_layout: bool
) -> tuple[dict[str, Weight], list[str]]:
    """Each slot's weight, a tied model's stored head too, and the vision parts left out."""
    found: dict[str, Weight] = {}
    vision = set()
    for name, tensor in tensors.items():
        if part := _VISION.match(name):
            vision.add(part[1])
        elif not _CACHES.fullmatch(name):
            _check_type(name, tensor)
            for key, weight in _canonical(config, Weight(name, tensor), mistral_layout).items():
                if found.setdefault(key, weight) is not weight:
                    raise EffortError(f"{name} and {found[key].source_name} are the same tensor")
    _check_count(found, _LAYER, config["num_hidden_layers"], "layers")
    _check_count(found, _EXPERT, expert_count(config), "experts")

    weights = {}
    for slot in layout.slots(config | {"tie_word_embeddings": False}):
        key = slot.mistral_name if mistral_layout else slot.hf_name
        if key in found:
            weight = found.pop(key)
            _check_shape(weight, slot.shape)
            heads = slot.rope_heads if mistral_layout else 0
            weights[slot.name] = replace(weight, interleaved_heads=heads)
        elif slot.name != layout.HEAD:
            raise EffortError(f"the checkpoint has no {key}")
        elif not config["tie_word_embeddings"]:
            raise EffortError(f"the checkpoint has no {key}, and its embeddings are not tied")
    for weight in found.values():
        raise EffortError(f"the bucket format has no place for the tensor {weight.source_name}")
    return weights, sorted(vision)


def _canonical(config: Config, weight: Weight, mistral_layout: bool) -> dict[str, Weight]:
    name = weight.source_name
    if not mistral_layout:
        for pattern, replacement in _RENAMES:
            name = pattern.sub(replacement, name)
    fused = _FUSED.fullmatch(name)
    if not fused or not expert_count(config):
        return {name: weight}

    hidden, inner = config["hidden_size"], config["intermediate_size"]
    parts, rows, columns = (
        (["w2"], hidden, inner) if fused[2] == "down_proj" else (["w1", "w3"], inner, hidden)
    )
    experts = expert_count(config)
    _check_shape(weight, (experts, len(parts) * rows, columns))
    stacked = replace(weight, tensor=weight.tensor.reshaped((experts * len(parts) * rows, columns)))
    keys = [
        f"{fused[1]}.block_sparse_moe.experts.{e}.{w}.weight" for e in range(experts) for w in parts
    ]
    return {key: stacked.rows(n * rows, (n + 1) * rows) for n, key in enumerate(keys)}


def _check_type(name: str, tensor: Stored | Pickled) -> None:
    kind = DTYPE_NAMES[tensor.spec.dtype]
    if _QUANTIZED.fullmatch(name) or kind.startswith(("U", "I", "F8")):
        raise EffortError(f"{name} is quantized ({kind}): use the full-precision checkpoint")
    if tensor.spec.dtype not in (BF16, F16, F32):
        raise EffortError(f"{name} is {kind}, and weights must be BF16, F16 or F32")


def _check_count(
    found: Mapping[str, Weight], pattern: re.Pattern[str], want: int, what: str
) -> None:
    have = max((int(m[1]) + 1 for name in found if (m := pattern.match(name))), default=want)
    if have != want:
        raise EffortError(f"the config says {want} {what}, but the checkpoint has {have}")


def _check_shape(weight: Weight, want: Shape) -> None:
    have = weight.tensor.spec.shape
    if have != want:
        transposed = ": it is transposed" if have == want[:-2] + want[:-3:-1] else ""
        raise EffortError(
            f"{weight.source_name} has shape {list(have)}, but the config needs {list(want)}"
            + transposed
        )
