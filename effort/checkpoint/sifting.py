"""A checkpoint's language model: its tensors without wrappers' prefixes, caches or other senses."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np

from effort.checkpoint.lazy import LazyTensor
from effort.checkpoint.weights import Listed, Tensor, Weight
from effort.errors import EffortError
from effort.io.arrays import BF16, F16, F32
from effort.io.tensorfile import DTYPE_NAMES

# torch.compile, DDP, FSDP, activation checkpointing and PEFT each leave their name in a path.
_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module"
    r"|base_layer)\.|^((_orig_mod\.)?module\.)+|^base_model\.model\."
)
_EMBEDDINGS = re.compile(r"(.*?)((language_)?model\.)*(embed_tokens|tok_embeddings)\.weight")
_CACHES = re.compile(
    r".*rotary_emb\.((original_)?inv_freq|cos_cached|sin_cached)|rope\.freqs|.*\._extra_state"
    r"|(.*\.)?position_ids|.*\.(attn|attention)\.(masked_)?bias"
)
_OTHER_SENSES = re.compile(
    r"(?:model\.)?(vision_\w+|visual|multi_modal_projector|patch_merger|pre_mm_projector_norm"
    r"|image_newline|embed_vision|audio_\w+|embed_audio)(\.|$)"
)
_MTP = re.compile(r"(.*\.)?mtp(_\w+)?\..*")  # modules for multi-token prediction
_QUANTIZED = re.compile(
    r".*(\.(qweight|qzeros|scales|weight_scale(_inv)?|weight_packed|SCB)|proj_(blocks|scales))"
)
_ADAPTER = re.compile(r".*\.lora_[abAB]\b.*")


def sift(tensors: Mapping[str, Tensor]) -> Listed:
    """The weights by their plain names, and a note of what was left out."""
    plain = {name: _WRAPPERS.sub("", name) for name in tensors}
    prefix = next((m[1] for name in plain.values() if (m := _EMBEDDINGS.fullmatch(name))), "")
    if not prefix.endswith(".") or not all(name.startswith(prefix) for name in plain.values()):
        prefix = ""  # otherwise every name has it: some other wrapper's
    weights: dict[str, Weight] = {}
    senses = set()
    for source, tensor in tensors.items():
        name = plain[source].removeprefix(prefix)
        if part := _OTHER_SENSES.match(name):
            senses.add(part[1])
        elif not _CACHES.fullmatch(name) and not _MTP.fullmatch(name):
            weight = Weight(source, _checked(source, tensor))
            if weights.setdefault(name, weight) is not weight:
                raise EffortError(f"{source} and {weights[name].source_name} are the same tensor")
    kind = "vision and audio" if any("audio" in part for part in senses) else "vision"
    notes = [f"left out the {kind} parts: {', '.join(sorted(senses))}"] if senses else []
    if any(map(_MTP.fullmatch, plain.values())):
        notes.append("left out the modules for multi-token prediction")
    return weights, notes


def _checked(name: str, tensor: Tensor) -> Tensor:
    dtype, shape = tensor.spec
    kind = DTYPE_NAMES[dtype]
    if _ADAPTER.fullmatch(name):
        raise EffortError(f"{name} belongs to a LoRA adapter: merge it into the model first")
    if _QUANTIZED.fullmatch(name) or (kind.startswith(("U", "I", "F8")) and len(shape) > 1):
        raise EffortError(
            f"{name} is quantized ({kind}) in a way that is not supported, or that the config "
            "does not describe: use the full-precision checkpoint"
        )
    if dtype == np.float64:
        return LazyTensor.of(tensor).as_float32()
    if dtype not in (BF16, F16, F32):
        raise EffortError(f"{name} is {kind}, and weights must be BF16, F16, F32 or F64")
    return tensor
