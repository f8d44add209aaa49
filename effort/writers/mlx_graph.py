"""A model as stock mlx-lm builds it: the config that it reads, and the parameters that it loads.

effort's runtime corrects mlx-lm's classes in places. An MLX folder runs without those
corrections, so each is put into the config, or reported, or the model is refused.
"""

from __future__ import annotations

import importlib
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from effort.errors import EffortError
from effort.families import layout, rope
from effort.families.config import FULL, SLIDING, expert_count, family_of, is_generic, windows
from effort.families.generic import classes, manifest, quirks
from effort.families.layout import Slot
from effort.families.values import Config, untagged
from effort.io.arrays import Shape
from effort.runtime.model.rope import Rope

_OTHER_SENSES = ("vision_config", "audio_config")  # LM Studio would look for their weights
_EXPERT_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_FIRST_EXPERT = re.compile(r"\.experts\.0(\.w[123]\.weight)?$")
# When tied, these classes multiply by the embeddings' array, which must then be dense.
_NEVER_TIED = ("llama4_text", "minicpm", "seed_oss")


class Parameter(NamedTuple):
    shape: Shape
    slots: tuple[Slot, ...]  # one for each expert of a stack; none if the class never uses it
    module: nn.Module | None  # whose weight it is


class StockModel:
    """`parameters` is by name, and `notes` says where mlx-lm departs from the source."""

    def __init__(self, source: Config, where: str) -> None:
        self._source, self._where = source, where
        self.notes: list[str] = []
        generic = is_generic(source)
        self.config = _generic_config(source, where) if generic else _built_in_config(source)
        self._limit_context()
        tied = source["tie_word_embeddings"] and self._class_name() not in _NEVER_TIED
        slots = self._build(tied)
        if tied and _ends(source)[1] in dict(self._graph.named_modules()):  # it never ties
            slots = self._build(tied=False)
        self.parameters = self._match(slots)
        self._check_ropes()

    def keeps_type(self, name: str) -> bool:
        """Whether mlx-lm leaves this parameter out when it casts a model to 16 bits."""
        return not getattr(self._graph, "cast_predicate", lambda _: True)(name)

    def _class_name(self) -> str:
        kind = self.config["model_type"]
        if is_generic(self._source):
            return classes.family_of(self.config, self._where).module
        return "llama" if kind == "mistral" else kind

    def _refusal(self, why: str) -> EffortError:
        return EffortError(
            f"{self._where}: mlx-lm's {self._class_name()} {why}: use --format buckets"
        )

    def _set(self, key: str, value: object) -> None:
        for settings in filter(None, (self.config, self.config.get("text_config"))):
            settings[key] = value

    def _limit_context(self) -> None:
        """A class without the model's sliding window is right only for texts that fit in it."""
        source = self._source
        if is_generic(source):
            missed = manifest.of(source)["windows"]
        else:
            missed = [] if SLIDING in self.config.get("layer_types", ()) else windows(source)
        if self.config.get("sliding_window_pattern") == source["num_hidden_layers"] + 1:
            raise self._refusal("needs a layer of full attention among the layer_types")
        window, context = min(filter(None, missed), default=None), source["max_position_embeddings"]
        if window and (context is None or window < context):
            self._set("max_position_embeddings", window)
            self.notes.append(
                f"mlx-lm lacks this model's sliding window, so the folder's context is {window} "
                "tokens"
            )

    def _build(self, tied: bool) -> dict[str, tuple[Slot, ...]]:
        """Make the graph as the loader does, and return the slots of each tensor to be stored."""
        self._set("tie_word_embeddings", tied)
        slots, name = _slots_by_parameter(self._source, tied), self._class_name()
        # Stand-ins: these arrays, like the graph's own, are lazy and never computed.
        stored = {key: mx.zeros(_stacked(each)) for key, each in slots.items()}
        with classes.blaming(f"{self._where}: mlx-lm's {name} cannot load this model"):
            module = importlib.import_module(f"{classes.PACKAGE}.{name}")
            self._graph = module.Model(module.ModelArgs.from_dict(untagged(self.config)))
            loaded = getattr(self._graph, "sanitize", dict)(dict(stored))
        for key in stored:
            if loaded.get(key) is not stored[key]:
                raise self._refusal(f"would drop or alter {key} as it loads the folder")
        return slots

    def _match(self, slots: Mapping[str, tuple[Slot, ...]]) -> dict[str, Parameter]:
        modules, spare = dict(self._graph.named_modules()), classes.spare_modules(self._graph)
        shapes = {name: a.shape for name, a in dict(tree_flatten(self._graph.parameters())).items()}
        found = {}
        for name in {**slots, **shapes}:
            path, _, last = name.rpartition(".")
            if name not in shapes:
                raise self._refusal(f"has no place for {name}")
            if path not in spare and (name not in slots or _stacked(slots[name]) != shapes[name]):
                raise self._refusal(f"needs a {name} of shape {list(shapes[name])}")
            module = modules.get(path) if last == "weight" else None
            found[name] = Parameter(shapes[name], slots.get(name, ()), module)
        return found

    def _check_ropes(self) -> None:
        for stock, exact in self._rope_pairs():
            if _turn_alike(stock, exact):
                continue
            settings = exact.rotation.settings
            if settings["rope_type"] == "longrope":
                note = "mlx-lm uses longrope's long_factor for short texts too"
            elif settings["rope_type"] == "yarn" and settings.get("truncate") is False:
                note = "mlx-lm rounds the ends of YaRN's ramp, which this model does not"
            else:
                raise self._refusal(f"does not apply this model's {settings['rope_type']} rope")
            self.notes += [note] * (note not in self.notes)

    def _rope_pairs(self) -> Iterator[tuple[Any, Rope]]:
        """Each rope of the class, and the one that effort's runtime would put in its place."""
        source, generic = self._source, is_generic(self._source)
        for number, layer in enumerate(self._graph.layers):
            for stock in classes.ropes_in(layer).values():
                if not generic:
                    yield stock, Rope(rope.of_whole_heads(source, self._where))
                elif recorded := manifest.of(source)["ropes"][number]:
                    settings = quirks.rope_settings(self._class_name(), recorded)
                    size = settings.get("size", classes.rope_size(stock))
                    rotation = rope.Rotation(settings, size, self._where)
                    yield stock, Rope(rotation, getattr(stock, "traditional", False))


def _turn_alike(stock: Any, exact: Rope) -> bool:
    x = mx.ones((1, 1, 1, max(classes.rope_size(stock), exact.dims)))
    positions = (min(position, exact.rotation.steady_length - 1) for position in (1, 2000))
    return all(
        np.allclose(stock(x, offset=int(at)), exact(x, int(at)), atol=2e-3) for at in positions
    )


def _generic_config(source: Config, where: str) -> Config:
    recorded = manifest.of(source)["arguments"]
    config = {key: value for key, value in recorded.items() if key not in _OTHER_SENSES}
    family = classes.family_of(config, where)
    if "text_config" not in source and family.module.endswith("_text"):
        del config["text_config"]  # which only a wrapper's class reads
    elif "text_config" in config:
        config["text_config"] = dict(config["text_config"])
        config["model_type"] = family.name.partition("/")[0]  # the wrapper's, for a model alone
    # These are in the weights now, and effort would apply them again when it reads the folder.
    folded = quirks.MISSED_MULTIPLIERS.get(config["model_type"], {}).values()
    return config | dict.fromkeys(folded, 1.0)


def _built_in_config(source: Config) -> Config:
    """Only Llama's and Ministral 3's classes have windows, and they need one layer without."""
    config, family = dict(source), family_of(source)
    if config["model_type"] == "ministral":
        config |= {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    for switch in {"attention_bias", "mlp_bias"} - family.defaults.keys():
        config.pop(switch, None)
    config.pop("layer_types", None)
    kinds = [SLIDING if window else FULL for window in windows(source)]
    if config["model_type"] == "mistral" and {*kinds} == {SLIDING, FULL}:
        config["layer_types"] = kinds
    return config


def _ends(source: Config) -> tuple[str, str]:
    """The paths of the embeddings and of the head."""
    if not is_generic(source):
        return "model.embed_tokens", "lm_head"
    recorded = manifest.of(source)
    return recorded["embeddings"], recorded["head"] or "lm_head"


def _slots_by_parameter(source: Config, tied: bool) -> dict[str, tuple[Slot, ...]]:
    """In the order of the layers, under the names that the class's `sanitize` gives."""
    slots = {slot.name: slot for slot in layout.with_head_matrix(layout.slots(source))}
    table, head = slots.pop(layout.EMBEDDINGS), slots.pop(layout.HEAD_MATRIX)
    ends = zip(_ends(source), [head] if tied else [table, head], strict=False)
    found: dict[str, tuple[Slot, ...]] = {f"{path}.weight": (slot,) for path, slot in ends}
    if is_generic(source):
        for entry in manifest.entries(source):
            if entry.kind == manifest.MATRIX:
                found[f"{entry.name}.weight"] = tuple(slots[n] for n in layout.matrix_names(entry))
            elif entry.name in slots:
                found[entry.name] = (slots[entry.name],)
        return found
    for slot in slots.values():
        name = slot.hf_name
        if expert_count(source) and ".experts." in name:
            block, role = name.partition(".experts.")[0], name.split(".")[-2]
            name = f"{block}.switch_mlp.{_EXPERT_PROJECTIONS[role]}.weight"
        found[name] = (*found.get(name, ()), slot)
    return found


def _stacked(slots: tuple[Slot, ...]) -> Shape:
    """A stack may hold a single expert."""
    is_stack = slots[0].bucketed and _FIRST_EXPERT.search(slots[0].hf_name)
    return (len(slots), *slots[0].shape) if is_stack else slots[0].shape
