"""What bucket and plain folders share: patterns, and telling one model from another."""

import fnmatch
from collections.abc import Iterable

from effort.errors import EffortError
from effort.models.config import Config

# What changes a tensor's shape or meaning. Precision, token ids and the like may differ.
_IDENTITY = (
    "model_type", "hidden_size", "intermediate_size", "moe_intermediate_size", "num_hidden_layers",
    "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size", "num_local_experts",
    "n_routed_experts", "num_experts", "num_experts_per_tok", "tie_word_embeddings", "rope_theta",
    "attention_bias", "mlp_bias",
)  # fmt: skip


def matching(pattern: str, names: Iterable[str], where: str) -> list[str]:
    names = list(names)
    if matches := [name for name in names if fnmatch.fnmatchcase(name, pattern)]:
        return matches
    example = f", whose names look like {names[-1]}" if names else ""
    raise EffortError(f"'{pattern}' matches no tensor in {where}{example}")


def different(base: str, other: str, evidence: str) -> EffortError:
    return EffortError(f"{base} and {other} hold different models: {evidence}")


def check_configs(base: str, ours: Config, other: str, theirs: Config) -> None:
    for key in _IDENTITY:
        pair = [_value(config, key) for config in (ours, theirs)]
        if None not in pair and pair[0] != pair[1]:
            raise different(base, other, f"{key} is {pair[0]!r:.60} and {pair[1]!r:.60}")


def _value(config: Config, key: str) -> object:
    places = config, config.get("text_config"), config.get("rope_parameters")
    return next((p[key] for p in places if isinstance(p, dict) and key in p), None)
