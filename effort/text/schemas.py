"""JSON Schemas where llguidance alone would let an invalid value through."""

import contextlib
import itertools
import json
from decimal import Decimal
from typing import Any

from jsonschema import Draft202012Validator, validators  # type: ignore[import-untyped]
from referencing import Registry

from effort.errors import EffortError
from effort.text import json_text
from effort.text.tools import Schema

_DATA = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")


class GrammarError(EffortError):
    """A schema or a grammar cannot be enforced. `tool` names the tool whose schema it is."""

    def __init__(self, reason: str, tool: str | None = None) -> None:
        super().__init__(reason)
        self.tool = tool


def inexact_constants(schema: Schema) -> list[int]:
    """The integers in `const` and `enum` that llguidance would round, as it holds doubles."""
    values = itertools.chain(*json_text.levels([schema.get("const"), schema.get("enum")]))
    return [v for v in values if isinstance(v, int) and (abs(v) > 1e308 or float(v) != v)]


def enforceable(schema: Any) -> Any:
    """A schema that llguidance enforces exactly, and whose values all fit this one."""
    if not isinstance(schema, dict):
        return [*map(enforceable, schema)] if isinstance(schema, list) else schema
    if inexact := inexact_constants(schema):
        raise GrammarError(f"{inexact[0]!s:.40} has too many digits here: write it as a string")
    least, required = schema.get("minProperties"), schema.get("required")
    if isinstance(least, int) and least > 1 + len(required if isinstance(required, list) else ()):
        # llguidance would count a key twice if it came twice.
        raise GrammarError("minProperties can be at most one above the required properties")
    fixed = {}
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            fixed[key] = {name: enforceable(inner) for name, inner in value.items()}
        else:
            fixed[key] = value if key in _DATA else enforceable(value)
    return fixed | _narrowed(schema)


def _narrowed(schema: Schema) -> Schema:
    """llguidance allows a whole exclusive bound itself, if the other bound is less than 1 away."""
    low: Any = schema.get("exclusiveMinimum", schema.get("minimum"))
    high: Any = schema.get("exclusiveMaximum", schema.get("maximum"))
    if not (all(isinstance(end, int | float) for end in (low, high)) and low < high < low + 1):
        return {}
    step = 10.0 ** (Decimal(high - low).adjusted() - 6)
    moved = {"exclusiveMinimum": (low, step), "exclusiveMaximum": (high, -step)}
    return {key: end + by for key, (end, by) in moved.items() if key in schema and end % 1 == 0}


def fault(schema: Schema, text: str) -> str | None:
    """Why a JSON text does not fit the schema, if it can be shown not to."""
    try:  # with doubles, 0.3 would be no multiple of 0.1
        schema, value = (json.loads(t, parse_float=Decimal) for t in (json.dumps(schema), text))
    except (ValueError, RecursionError):
        return "it is not JSON"
    # Python lacks some of llguidance's patterns, and its depth of references.
    with contextlib.suppress(Exception):
        kind = validators.validator_for(schema, Draft202012Validator)
        # An empty registry fetches no reference.
        return next(kind(schema, registry=Registry()).iter_errors(value)).message
    return None
