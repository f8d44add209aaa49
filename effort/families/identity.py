"""Whether two configs describe the same model."""

import json
from collections.abc import Iterable

import xxhash

from effort.errors import EffortError
from effort.families import layout
from effort.families.config import Config

# What changes a tensor's shape or meaning. Precision, token ids and the like may differ.
DEFINING = (
    "model_type", "hidden_size", "intermediate_size", "moe_intermediate_size", "num_hidden_layers",
    "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size", "num_local_experts",
    "n_routed_experts", "num_experts", "num_experts_per_tok", "tie_word_embeddings", "rope_theta",
    "attention_bias", "mlp_bias",
)  # fmt: skip


def difference(one: Config, other: Config, keys: Iterable[str] | None = None) -> str | None:
    """The first thing that tells two completed configs apart, in words.

    That is one of `keys`, by default any key, or else a tensor's name or shape.
    """
    for key in sorted(one.keys() | other.keys()) if keys is None else keys:
        if found := _compare(key, one.get(key), other.get(key)):
            return found
    ours, theirs = (_shapes(layout.slots(config)) for config in (one, other))
    found_in_tensors = (_compare(name, ours.get(name), theirs.get(name)) for name in ours | theirs)
    return next(filter(None, found_in_tensors), None)


def stated_difference(one: Config, other: Config) -> str | None:
    """As `difference`, for configs of any family as they were saved: a missing key says nothing."""
    for key in DEFINING:
        pair = [_stated(config, key) for config in (one, other)]
        if None not in pair and (found := _compare(key, *pair)):
            return found
    return None


def different(one: object, other: object, evidence: str) -> EffortError:
    return EffortError(f"{one} and {other} hold different models: {evidence}")


def shape_digest(config: Config) -> str:
    """What a shard records of its model, for when there is no config to compare."""
    last = _shapes(layout.layer_slots(config, config["num_hidden_layers"] - 1))
    described = json.dumps([config["vocab_size"], list(last.items())])
    return xxhash.xxh3_128(described.encode()).hexdigest()


def _shapes(slots: Iterable[layout.Slot]) -> dict[str, list[int]]:
    """Without the head, which a checkpoint may store or tie."""
    return {slot.name: list(slot.shape) for slot in slots if slot.name != layout.HEAD}


def _compare(name: str, ours: object, theirs: object) -> str | None:
    if ours == theirs:
        return None
    a, b = ("absent" if value is None else f"{value!r:.60}" for value in (ours, theirs))
    return f"{name} is {a} and {b}"


def _stated(config: Config, key: str) -> object:
    places = config, config.get("text_config"), config.get("rope_parameters")
    return next((p[key] for p in places if isinstance(p, dict) and key in p), None)
