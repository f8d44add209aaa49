"""Where mlx-lm's class would pass over a setting: honour it in its place, or refuse it by name."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mlx_lm.models.cache import RotatingKVCache, make_prompt_cache

from effort.errors import EffortError
from effort.families import rope
from effort.families.config import FULL, SLIDING
from effort.families.generic import classes, translation
from effort.families.generic.meaning import Meaning
from effort.families.values import Config

# Settings for training, for choosing a kernel, or for tokens.
_HARMLESS = re.compile(
    r".*(dropout|drop|_token_id|_token_index|jitter|jitter_noise|jitter_eps|_kernels?|_loss_coef)"
    r"|(.*_)?(init|initializer|mtp|nextn|summary|aux_loss)(_.*)?|output_.*|use_cache|_.*|dtype"
    r"|(mamba_)?chunk_size|time_step_(min|max|floor|scale)|use_mambapy"
    r"|max_position_embeddings|max_seq_len|tie_word_embeddings|model_type|num_labels|reorder_and_upcast_attn"
    r"|.*_in_fp32|use_associative_scan|is_decoder|num_logits_to_keep|problem_type"
)
# If a class passed over these, the tensors would not fit it.
_SEEN_IN_SHAPES = re.compile(
    r".*(bias|(hidden|intermediate|vocab)_size|head_dim|_heads|n_inner|num_hidden_layers)"
)
# `ropes` and `windows` see to these.
_POSITIONS = re.compile(r"rope_(parameters|scaling|theta)|partial_rotary_factor|sliding_window")
_ROPE_OPTIONS = {
    "type", "rope_type", "rope_theta", "factor", "attention_factor", "beta_fast", "beta_slow",
    "mscale", "mscale_all_dim", "truncate", "short_factor", "long_factor", "low_freq_factor",
    "high_freq_factor",
}  # fmt: skip
# Text has one position for all of mrope's sections.
_ROPE_ASIDES = {
    "max_position_embeddings", rope.TRAINED, "partial_rotary_factor", "mrope_section",
    "mrope_interleaved", "interleaved", "type", "rope_type",
}  # fmt: skip
# GELU's approximations stay within 0.001 of it.
_SAME_FUNCTION = {"swish": "silu"} | dict.fromkeys(
    ["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu"
)
# Faults of mlx-lm's classes that their source does not show, as benchmarks/families.py finds them:
# a setting, and the values at which the class agrees with transformers.
_MISREAD: dict[str, dict[str, Callable[[Any], bool]]] = {
    # The multipliers miss k, and v.
    "falcon_h1": dict.fromkeys(["key_multiplier", "attention_in_multiplier"], lambda x: x == 1),
    "glm4_moe_lite": {"rms_norm_eps": lambda x: x <= 1e-5},  # it reaches two more norms
    "gpt_bigcode": {"multi_query": bool},  # otherwise q, k and v are interleaved
    "jamba": {"num_experts": lambda x: x == 1},  # it rescales the chosen experts' weights
    # In these two, a norm spans all the groups.
    "granitemoehybrid": {"mamba_n_groups": lambda x: x == 1},
    "mamba2": {"n_groups": lambda x: x == 1, "layer_norm_epsilon": lambda x: x <= 1e-5},
    "recurrent_gemma": {"rms_norm_eps": lambda x: x <= 1e-5},  # it misses the last norm
}


@dataclass(frozen=True)
class Audit:
    graph: Any
    arguments: Config
    meaning: Meaning
    reading: classes.Reading
    where: str

    def _refusal(self, key: str, value: object, fault: str = "would pass over") -> EffortError:
        return EffortError(
            f"{self.where}: {key:.60} is {value!r:.60}, which mlx-lm's "
            f"{self.arguments['model_type']} {fault}"
        )

    def _reads(self, key: str) -> bool:
        return bool(self.meaning.names(key) & self.reading.settings)

    def check_settings(self) -> None:
        """A class that does not read a setting is taken to do what transformers does without it."""
        module = type(self.graph).__module__.rpartition(".")[2]
        for key, agrees in _MISREAD.get(module, {}).items():
            if not agrees(value := self.meaning.settings[key]):
                raise self._refusal(key, value, "runs differently from transformers")
        for key, value in self.meaning.settings.items():
            if not self.meaning.uses(key) or self._reads(key):
                continue
            if any(kind.fullmatch(key) for kind in (_HARMLESS, _SEEN_IN_SHAPES, _POSITIONS)):
                continue
            if key == "layer_types" and set(value or ()) <= {SLIDING, FULL}:
                continue
            usual = self.meaning.usual(key)
            one, other = (_SAME_FUNCTION.get(str(each), each) or None for each in (value, usual))
            if one != other:
                raise self._refusal(key, value)

    def ropes(self) -> list[Config | None]:
        """By layer, the settings of a rope to put in place of mlx-lm's."""
        layers, settings = self.graph.layers, self.meaning.settings
        if self.meaning.known is None:
            scaling = self.arguments.get("rope_scaling")
            if scaling and not (self._reads("rope_scaling") or self._reads("rope_parameters")):
                raise self._refusal("rope_scaling", scaling)
            return [None] * len(layers)
        wanted = translation.layer_ropes(settings, len(layers), self.where)
        modules = [list(classes.ropes_in(layer).values()) for layer in layers]
        for each in filter(None, wanted) if not any(modules) else ():
            self._check_own_rope(each)
        pairs = zip(wanted, modules, strict=True)
        return [self._replacement(each, own[0]) if each and own else None for each, own in pairs]

    def _replacement(self, settings: Config, module: Any) -> Config:
        if settings["rope_type"] != "default" and self.meaning.mentions("long_mscale"):
            if settings.get("short_mscale") != settings.get("long_mscale"):
                raise self._refusal("the rope setting short_mscale", settings.get("short_mscale"))
            settings = settings | {"attention_factor": settings.get("long_mscale")}
        for key in settings.keys() - _ROPE_OPTIONS - _ROPE_ASIDES:
            if settings[key] and self.meaning.mentions(key) and not self._reads(key):
                raise self._refusal(f"the rope setting {key}", settings[key])
        size = classes.rope_size(module)
        partial = settings["rope_type"] != "default" or self.meaning.mentions("partial_rotary")
        if partial and settings["rope_type"] != "proportional":
            share = rope.Rotation(settings | {"rope_type": "default"}, size, self.where).share
            head = self.arguments.get("head_dim") or 0
            if size <= head and not self._reads("qk_rope_head_dim"):  # there it is a part apart
                size = int(head * share)
        rope.Rotation(settings, size, self.where)
        return settings | ({"size": size} if size != classes.rope_size(module) else {})

    def _check_own_rope(self, settings: Config) -> None:
        """For a class with a rope that cannot be replaced, or with none."""
        kind, text = settings["rope_type"], self.reading.text.lower()
        if "rope" not in text:
            return
        if kind != "default" and not (self.arguments["rope_scaling"] and kind in text):
            raise self._refusal("rope_type", kind)
        for key in settings.keys() - _ROPE_ASIDES:
            if settings[key] is not None and key not in text:
                raise self._refusal(f"the rope setting {key}", settings[key])

    def windows(self) -> list[int | None]:
        """By layer, a sliding window that the class would leave out."""
        layers, settings = self.graph.layers, self.meaning.settings
        none: list[int | None] = [None] * len(layers)
        size = settings.get("sliding_window")
        if not size or not self.meaning.uses("sliding_window"):
            return none
        if size >= (settings.get("max_position_embeddings") or math.inf):
            return none
        kinds = (self.meaning.uses("layer_types") and settings.get("layer_types")) or None
        wanted = [size if kind == SLIDING else None for kind in kinds or [SLIDING] * len(layers)]
        if not self._reads("sliding_window"):
            if any(wanted) and not all(map(classes.takes_mask, layers)):
                raise self._refusal("sliding_window", size)
            return wanted[: len(layers)]
        if kinds and not self._reads("layer_types"):
            caches = zip(make_prompt_cache(self.graph), wanted, strict=False)
            if any(isinstance(cache, RotatingKVCache) != bool(want) for cache, want in caches):
                raise self._refusal("layer_types", kinds)
        return none
