"""A model as stock mlx-lm builds it: the config that it reads, and the parameters that it loads.

effort's runtime corrects mlx-lm's classes in places. An MLX folder runs without those
corrections, so each is put into the config, or reported, or the model is refused.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import MODEL_REMAPPING

from effort.errors import EffortError
from effort.families import layout, rope
from effort.families.config import FULL, SLIDING, expert_count, family_of, is_generic, windows
from effort.families.generic import classes, manifest, quirks
from effort.families.generic.table import GenericFamily
from effort.families.layout import Slot
from effort.families.values import Config, untagged
from effort.io.arrays import Shape
from effort.runtime.model.rope import Rope

_OTHER_SENSES = ("vision_config", "audio_config")  # LM Studio would look for their weights
_EXPERT_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_FIRST_EXPERT = re.compile(r"\.experts\.0(\.w[123]\.weight)?$")
# When tied, these classes need dense embeddings, or leave out the scale of the logits.
_NEVER_TIED = ("llama4_text", "minicpm", "minicpm3", "seed_oss")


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
        self._check_windows()
        self.parameters = self._tied_parameters() or self._parameters(tied=False)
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

    def _build(self) -> Any:
        """The graph, as the loader makes it. Its random weights are lazy, and never computed."""
        name = self._class_name()
        with classes.blaming(f"{self._where}: mlx-lm's {name} cannot take this config"):
            module = importlib.import_module(f"{classes.PACKAGE}.{name}")
            return module.Model(module.ModelArgs.from_dict(untagged(self.config)))

    def _check_windows(self) -> None:
        """A class without the model's sliding window is right only for texts that fit in it."""
        source, text = self._source, self.config.get("text_config", self.config)
        if text.get("sliding_window_pattern") == source["num_hidden_layers"] + 1:
            raise self._refusal("needs a layer of full attention among the layer_types")
        wanted = manifest.of(source)["windows"] if is_generic(source) else windows(source)
        caches = make_prompt_cache(self._build()) if any(wanted) else []
        for window, cache in zip(wanted, caches, strict=False):
            own = getattr(cache, "max_size", None)
            if window and own and own != window:
                self._note(f"mlx-lm gives this model a sliding window of {own}, not {window}")
            elif window and not own and window < (source["max_position_embeddings"] or math.inf):
                self._set("max_position_embeddings", window)
                self._note(
                    "mlx-lm lacks this model's sliding window, so the folder's context is "
                    f"{window} tokens"
                )

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _tied_parameters(self) -> dict[str, Parameter] | None:
        """None if the model is not tied, or its class must be given the embeddings twice."""
        if self._source["tie_word_embeddings"] and self._class_name() not in _NEVER_TIED:
            with contextlib.suppress(EffortError):
                return self._parameters(tied=True)
        return None

    def _parameters(self, tied: bool) -> dict[str, Parameter]:
        self._set("tie_word_embeddings", tied)
        self._graph, slots = self._build(), _slots_by_parameter(self._source, tied)
        self._check_sanitize({name: _stacked(each) for name, each in slots.items()})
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

    def _check_sanitize(self, shapes: Mapping[str, Shape]) -> None:
        """The loader runs `sanitize` on tensors that have been through it: it must leave them."""
        stored = {name: mx.random.normal(shape) for name, shape in shapes.items()}  # lazily
        with classes.blaming(f"{self._where}: mlx-lm's {self._class_name()} cannot load this"):
            loaded = getattr(self._graph, "sanitize", dict)(dict(stored))
        for name, array in stored.items():
            kept = loaded.get(name)
            comparable = kept is not None and array.ndim <= 1  # a matrix is too large to compute
            if kept is not array and not (comparable and mx.array_equal(kept, array)):
                raise self._refusal(f"would drop or alter {name} as it loads the folder")

    def _check_ropes(self) -> None:
        """Two departures are mlx-lm's own choice for every such model, and only get a note."""
        for stock, rotation, traditional in self._ropes():
            settings, note = dict(rotation.settings), None
            if rotation.kind == "longrope":
                settings["short_factor"] = settings["long_factor"]
                note = "mlx-lm uses longrope's long_factor for short texts too"
            elif rotation.kind == "yarn":
                settings["truncate"] = True
                note = "mlx-lm rounds the ends of YaRN's ramp, which this model does not"
            if _turn_alike(stock, Rope(rotation, traditional)):
                continue
            if note and _turn_alike(stock, Rope(replace(rotation, settings=settings), traditional)):
                self._note(note)
                continue
            setting = "rope_theta" if rotation.kind == "default" else f"{rotation.kind} rope"
            if rotation.size != classes.rope_size(stock):
                setting = "partial_rotary_factor"
            raise self._refusal(f"does not apply this model's {setting} as it is set")

    def _ropes(self) -> Iterator[tuple[Any, rope.Rotation, bool]]:
        """Each rope of the class, what it should compute, and whether it pairs neighbours."""
        source = self._source
        for number, layer in enumerate(self._graph.layers):
            for stock in classes.ropes_in(layer).values():
                if not is_generic(source):
                    yield stock, rope.of_whole_heads(source, self._where), False
                elif settings := manifest.of(source)["ropes"][number]:
                    size = settings.get("size", classes.rope_size(stock))
                    rotation = rope.Rotation(settings, size, self._where)
                    yield stock, rotation, getattr(stock, "traditional", False)


def _turn_alike(stock: Any, exact: Rope) -> bool:
    x = mx.ones((1, 1, 1, max(classes.rope_size(stock), exact.dims)))
    positions = (int(min(position, exact.rotation.steady_length - 1)) for position in (1, 2000))
    return all(np.allclose(stock(x, offset=at), exact(x, at), atol=2e-3) for at in positions)


def _generic_config(source: Config, where: str) -> Config:
    """The source's config, with each setting that the class reads in the words that it knows.

    transformers must accept the result too: the loader's tokenizer reads it.
    """
    arguments = manifest.of(source)["arguments"]
    family, kind = classes.family_of(arguments, where), arguments["model_type"]
    translated = arguments.get("text_config", arguments)
    needed = (family.read | family.placeholders | {"num_hidden_layers"}) - _derived(family)
    if "rope_scaling" in needed:  # which transformers takes in place of all of `rope_parameters`
        needed |= {"rope_theta", "partial_rotary_factor"}
    read = {key: value for key, value in translated.items() if key in needed}
    # These are in the weights now, and effort would apply them again when it reads the folder.
    read |= dict.fromkeys(quirks.MISSED_MULTIPLIERS.get(kind, {}).values(), 1.0)
    config = {k: v for k, v in source.items() if k not in (*_OTHER_SENSES, manifest.KEY)}
    config = {k: v for k, v in config.items() if v is not None or k != "max_position_embeddings"}
    if "text_config" in config:
        inner = config["text_config"] | read | {"model_type": translated["model_type"]}
        return config | {"text_config": inner}
    config |= read | {"model_type": kind}
    if kind.endswith("_text") and MODEL_REMAPPING.get(kind, kind) != family.module:
        # The loader finds this class only under the type of the model that wraps it.
        shared = {key: config[key] for key in ("vocab_size", "eos_token_id") if key in config}
        return shared | {"model_type": kind.removesuffix("_text"), "text_config": config}
    return config


def _derived(family: GenericFamily) -> set[str]:
    """The settings that transformers works out from others, and refuses to be given."""
    from transformers import CONFIG_MAPPING

    members = inspect.getmembers(CONFIG_MAPPING[family.reference]) if family.reference else []
    return {name for name, member in members if isinstance(member, property) and not member.fset}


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
