"""The table of generic families: for each, mlx-lm's module and what becomes of each config key.

`scripts/write_families.py` writes `table.jsonl`, a line for each family.
"""

from __future__ import annotations

import functools
import json
from dataclasses import dataclass
from pathlib import Path

PATH = Path(__file__).with_name("table.jsonl")


@dataclass(frozen=True)
class GenericFamily:
    # A `model_type`. A variant adds a slash and its architecture, or its language model's type.
    name: str
    module: str  # in mlx_lm.models
    # The language model's type in transformers, whose answers are the ones to match. None for a
    # family that transformers lacks: mlx-lm's class is then the only definition.
    reference: str | None = None

    # Each config key of the family is in one of these four.
    read: frozenset[str] = frozenset()  # mlx-lm's class reads it
    supplied: frozenset[str] = frozenset()  # the class does not, and effort acts in its place
    fixed: frozenset[str] = frozenset()  # only transformers reads it: it must have its default
    harmless: frozenset[str] = frozenset()  # it changes no answer, or shows in a tensor's shape

    # What the class needs of its config.
    placeholders: frozenset[str] = frozenset()  # arguments that it insists on, and never uses
    mamba_layer_types: bool = False  # its layers are "mamba" and "attention"
    spells_nope: bool = False  # a model without positions has the type "nope", and not null
    spells_window_pattern: bool = False  # "LLLG", and not 4

    # Positions.
    takes_window: bool = False  # its layers take (x, mask, cache), so a window can be imposed
    partial_rope: bool = False  # transformers applies partial_rotary_factor without a scaling too
    rope_keys: frozenset[str] = frozenset()  # the rope settings that transformers' model looks up
    own_rope: frozenset[str] = frozenset()  # the rope types and settings that the class names

    @property
    def keys(self) -> frozenset[str]:
        return self.read | self.supplied | self.fixed | self.harmless


def parse(line: str) -> GenericFamily:
    fields = json.loads(line)
    for name, value in fields.items():
        if isinstance(value, list):
            fields[name] = frozenset(value)
    return GenericFamily(**fields)


@functools.cache
def families() -> dict[str, GenericFamily]:
    entries = map(parse, PATH.read_text("utf-8").splitlines())
    return {entry.name: entry for entry in entries}


def find(model_type: object, variants: object = None) -> GenericFamily | None:
    """`variants` lists architectures, or types of a language model. Both may come from anywhere."""
    if not isinstance(model_type, str) or "/" in model_type:
        return None
    table = families()
    for variant in variants if isinstance(variants, list) else ():
        if family := table.get(f"{model_type}/{variant}"):
            return family
    # A wrapper's class also runs its language model, when that was saved alone.
    return table.get(model_type) or table.get(model_type.removesuffix("_text"))
