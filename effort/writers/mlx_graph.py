"""A model as stock mlx-lm builds it: the config that it reads, and the parameters that it loads.

effort's runtime corrects mlx-lm's classes in places. An MLX folder runs without those
corrections, so each is put into the config, or reported, or the model is refused.
"""

from __future__ import annotations

import contextlib
import copy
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
from effort.families.config import FAMILIES, FULL, SLIDING, architecture, family_of, windows
from effort.families.generic import classes, manifest, quirks
from effort.families.generic.table import GenericFamily
from effort.families.layout import Slot
from effort.families.values import Config, untagged
from effort.io.arrays import Shape
from effort.runtime.model.rope import Rope

GROUPS = (32, 64, 128)  # how many inputs may share a scale and a bias
PARTS = ("weight", "scales", "biases")
_MOST_COMPARED = 1 << 16  # values: a larger stand-in for a tensor is never computed
_POSITIONS = re.compile(r"wpe|pos")
_OTHER_SENSES = ("vision_config", "audio_config")  # LM Studio would look for their weights
# When tied, these classes need dense embeddings, or leave out the scale of the logits.
_NEVER_TIED = ("llama4_text", "minicpm", "minicpm3", "seed_oss")


class Parameter(NamedTuple):
    shape: Shape
    slots: tuple[Slot, ...]  # one for each expert of a stack; none if the class never uses it
    is_quantized: bool  # then it is a module's `weight`, and is stored as `PARTS`


class StockModel:
    """`parameters` is by name, and `notes` says where mlx-lm departs from the source."""

    def __init__(self, source: Config, where: str) -> None:
        self._source, self._where = source, where
        self.notes: list[str] = []
        if source["model_type"] in FAMILIES:
            config, self._family = _built_in_config(source), None
            self._class = "llama" if config["model_type"] == "mistral" else config["model_type"]
        else:
            config = _generic_config(source, where)
            self._family = classes.family_of(config, where)
            self._class = self._family.module
        self.config = copy.deepcopy(config)
        _spell_out_ropes(self.config.get("text_config", self.config))
        self._check_windows()
        self.parameters = self._tied_parameters() or self._parameters(tied=False)
        self._check_ropes()
        self._check_for_transformers()

    def keeps_type(self, name: str) -> bool:
        """Whether mlx-lm leaves this parameter out when it casts a model to 16 bits."""
        return not getattr(self._graph, "cast_predicate", lambda _: True)(name)

    def _refusal(self, why: str) -> EffortError:
        return EffortError(f"{self._where}: mlx-lm's {self._class} {why}: use --format buckets")

    def _set(self, key: str, value: object) -> None:
        for settings in filter(None, (self.config, self.config.get("text_config"))):
            settings[key] = value

    def _build(self) -> Any:
        """The graph, as the loader makes it. Its random weights are lazy, and never computed."""
        with classes.blaming(f"{self._where}: mlx-lm's {self._class} cannot take this config"):
            module = importlib.import_module(f"{classes.PACKAGE}.{self._class}")
            return module.Model(module.ModelArgs.from_dict(untagged(self.config)))

    def _check_windows(self) -> None:
        """A class without the model's sliding window is right only for texts that fit in it."""
        source, text = self._source, self.config.get("text_config", self.config)
        if text.get("sliding_window_pattern") == source["num_hidden_layers"] + 1:
            raise self._refusal("needs a layer of full attention among the layer_types")
        wanted = windows(source)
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
        if self._source["tie_word_embeddings"] and self._class not in _NEVER_TIED:
            with contextlib.suppress(EffortError):
                return self._parameters(tied=True)
        return None

    def _parameters(self, tied: bool) -> dict[str, Parameter]:
        self._set("tie_word_embeddings", tied)
        self._graph, slots = self._build(), _slots_by_parameter(self._source, tied)
        modules, spare = dict(self._graph.named_modules()), classes.spare_modules(self._graph)
        shapes = {name: _stacked(each) for name, each in slots.items()}
        shapes |= {
            name: s for name, s in self._shapes().items() if name.rpartition(".")[0] in spare
        }
        found = {}
        for name, shape in shapes.items():
            module, own = modules.get(name.removesuffix(".weight")), slots.get(name, ())
            found[name] = Parameter(shape, own, _is_quantized(name, module, shape, own))
        self._check_sanitize(found)
        needed = self._shapes()  # `sanitize` may have removed a head
        for name in sorted(shapes.keys() - needed.keys()):
            raise self._refusal(f"has no place for {name}")
        for name, shape in needed.items():
            if shapes.get(name) != shape:
                raise self._refusal(f"needs a {name} of shape {list(shape)}")
        return found

    def _shapes(self) -> dict[str, Shape]:
        return {name: x.shape for name, x in dict(tree_flatten(self._graph.parameters())).items()}

    def _check_sanitize(self, parameters: Mapping[str, Parameter]) -> None:
        """The loader runs `sanitize` on tensors that have been through it: it must leave them."""
        stored = {}
        for name, parameter in parameters.items():
            stored[name] = mx.random.normal(parameter.shape)  # lazily
            if parameter.is_quantized:
                names = (name.removesuffix("weight") + part for part in PARTS)
                stored.update(zip(names, mx.quantize(stored[name], GROUPS[0]), strict=True))
        with classes.blaming(f"{self._where}: mlx-lm's {self._class} cannot load this"):
            loaded = getattr(self._graph, "sanitize", dict)(dict(stored))
        for name, array in stored.items():
            kept: Any = loaded.get(name)
            comparable = kept is not None and array.size <= _MOST_COMPARED
            if kept is not array and not (comparable and mx.array_equal(kept, array)):
                raise self._refusal(f"would drop or alter {name} as it loads the folder")

    def _check_for_transformers(self) -> None:
        """The loader's tokenizer reads the config through transformers, whatever the family."""
        if self._family and not self._family.reference:
            from transformers import PreTrainedConfig

            with classes.blaming(f"{self._where}: mlx-lm's tokenizer refuses this config"):
                PreTrainedConfig.from_dict(untagged(self.config))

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
                if self._family is None:
                    yield stock, rope.of_whole_heads(source, self._where), False
                elif settings := manifest.of(source)["ropes"][number]:
                    size = settings.get("size", classes.rope_size(stock))
                    rotation = rope.Rotation(settings, size, self._where)
                    yield stock, rotation, getattr(stock, "traditional", False)


def _is_quantized(name: str, module: Any, shape: Shape, slots: tuple[Slot, ...]) -> bool:
    """Routers, small matrices and tables of positions stay dense."""
    if not hasattr(module, "to_quantized") or shape[-1] % GROUPS[0]:
        return False
    if not slots or slots[0].bucketed:
        return True
    return type(module) is nn.Embedding and not _POSITIONS.search(name)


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
    # The loader may know the class only by another spelling, or by a model that wraps this one.
    is_known = MODEL_REMAPPING.get(kind, kind) == family.module or "/" in family.name
    config["model_type"] = kind if is_known or kind.endswith("_text") else family.module
    if "text_config" in config:
        inner = config["text_config"] | read | {"model_type": translated["model_type"]}
        return config | {"text_config": inner}
    config = config | read | {"model_type": config["model_type"]}
    if is_known or not kind.endswith("_text"):
        return config
    shared = {key: config[key] for key in ("vocab_size", "eos_token_id") if key in config}
    return shared | {"model_type": kind.removesuffix("_text"), "text_config": config}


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


def _spell_out_ropes(text: Config) -> None:
    """Give mlx-lm, in its own words, what transformers would take from a default or another key."""
    modern = text.get("rope_parameters") or {}  # which may have a rope for each type of layer
    given = text.get("rope_scaling"), modern, *modern.values()
    for each in (each for each in given if isinstance(each, dict)):
        kind = each.get("rope_type")
        if kind not in ("yarn", "longrope", "llama3"):
            continue
        stated = text.get(rope.TRAINED) or each.get(rope.TRAINED)
        each[rope.TRAINED] = stated or text.get("max_position_embeddings")
        if kind != "yarn":
            continue
        rotation = rope.Rotation({"rope_theta": 1e4} | rope.settings_of(text, each), 2, "config")
        each["factor"], growth = rotation.factor, 0.1 * math.log(rotation.factor)
        if each.get("attention_factor") is not None and growth > 0:
            shared = 1 + growth * rotation.number("mscale_all_dim", 0, 0)
            each["mscale"] = max((rotation.magnitude * shared - 1) / growth, 0.0)


def _slots_by_parameter(source: Config, tied: bool) -> dict[str, tuple[Slot, ...]]:
    """In the order of the layers, under the names that the class's `sanitize` gives."""
    slots = {slot.name: slot for slot in layout.with_head_matrix(layout.slots(source))}
    table, head = slots.pop(layout.EMBEDDINGS), slots.pop(layout.HEAD_MATRIX)
    paths = architecture(source)
    found: dict[str, tuple[Slot, ...]] = {f"{paths.embeddings}.weight": (head if tied else table,)}
    if not tied:
        found[f"{paths.head or 'lm_head'}.weight"] = (head,)
    for slot in slots.values():
        name = f"{slot.path}.weight" if slot.bucketed else str(slot.path)
        found[name] = (*found.get(name, ()), slot)
    return found


def _stacked(slots: tuple[Slot, ...]) -> Shape:
    """A stack may hold a single expert, whose name is not the stack's."""
    first = slots[0]
    is_stack = first.bucketed and first.path not in (None, first.hf_name.removesuffix(".weight"))
    return (len(slots), *first.shape) if is_stack else first.shape
