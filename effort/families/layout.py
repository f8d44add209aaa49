"""Every tensor that a model has: its shape, its layer, and its name in each layout."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from effort.families.config import Config, expert_count, family_of, is_generic
from effort.families.generic import manifest
from effort.io.arrays import F16, Shape
from effort.io.tensorfile import DTYPES

EMBEDDINGS, HEAD, FINAL_NORM = "tok_embeddings.core", "output.core", "model.norm"
PER_LAYER_TABLE = "embed_tokens_per_layer.weight"  # Gemma 3n's: it can outweigh all the buckets
HEAD_MATRIX = "output"  # the head, in a format that stores it as buckets


class Slot(NamedTuple):
    name: str  # in bucket files; a matrix's tensors are `<name>.buckets` and so on
    hf_name: str
    mistral_name: str
    shape: Shape
    layer: int  # whose shard holds it
    bucketed: bool = False
    rope_heads: int = 0  # for q and k, whose rows Mistral's layout and GGUF order differently
    dtype: np.dtype = F16  # as it is stored, if it is dense

    @property
    def in_attention(self) -> bool:
        return ".attention." in self.name


def slots(config: Config) -> list[Slot]:
    """In the order that they are stored."""
    return [slot for n in range(config["num_hidden_layers"]) for slot in layer_slots(config, n)]


def matrices(config: Config) -> list[Slot]:
    return [slot for slot in slots(config) if slot.bucketed]


def head_source(found: list[Slot]) -> Slot | None:
    """Which of these slots gives the logits: a tied model's embeddings do."""
    by_name = {slot.name: slot for slot in found}
    return by_name.get(HEAD) or by_name.get(EMBEDDINGS)


def with_head_matrix(found: list[Slot]) -> list[Slot]:
    """The head as a matrix: in place of a dense head, or after tied embeddings."""
    source = head_source(found)
    if source is None:
        return found
    at, head = found.index(source), source._replace(name=HEAD_MATRIX, bucketed=True)
    return [*found[: at + (source.name == EMBEDDINGS)], head, *found[at + 1 :]]


def layer_slots(config: Config, layer: int) -> list[Slot]:
    """One shard's worth: a layer, and with the first all that lies outside the layers."""
    if is_generic(config):
        return list(_recorded_slots(config, layer))
    found = _outer_slots(config) if layer == 0 else []
    return found + sorted(_inner_slots(config, layer), key=lambda slot: slot.bucketed)


def matrix_names(entry: manifest.TensorEntry) -> list[str]:
    """A stack of experts is stored as one matrix for each."""
    experts = range(entry.shape[0]) if len(entry.shape) == 3 else ()
    return [expert_name(entry.name, expert) for expert in experts] or [entry.name]


def expert_name(stack: str, expert: int) -> str:
    return f"{stack}.experts.{expert}"


def _recorded_slots(config: Config, layer: int) -> Iterator[Slot]:
    """A generic family's tensors have mlx-lm's names."""
    for entry in manifest.entries(config, layer):
        name, shape = entry.name, tuple(entry.shape)
        if entry.kind == manifest.MATRIX:
            yield from (Slot(n, n, n, shape[-2:], layer, True) for n in matrix_names(entry))
        else:
            yield Slot(name, name, name, shape, layer, dtype=DTYPES[entry.kind])


def _outer_slots(config: Config) -> list[Slot]:
    table = config["vocab_size"], config["hidden_size"]
    found = [
        Slot(EMBEDDINGS, "model.embed_tokens.weight", "tok_embeddings.weight", table, 0),
        Slot(FINAL_NORM, "model.norm.weight", "norm.weight", table[1:], 0),
    ]
    if not config["tie_word_embeddings"]:
        found.append(Slot(HEAD, "lm_head.weight", "output.weight", table, 0))
    return found


def _inner_slots(config: Config, layer: int) -> list[Slot]:
    family = family_of(config)
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    ours, theirs = f"layers.{layer}.", f"model.layers.{layer}."
    found: list[Slot] = []

    def dense(name: str, hf: str, shape: Shape) -> None:
        found.append(
            Slot(ours + name, f"{theirs}{hf}.weight", f"{ours}{name}.weight", shape, layer)
        )

    def matrix(name: str, hf: str, mistral: str, shape: Shape, switch: str, rope: int = 0) -> None:
        name, hf, mistral = ours + name, theirs + hf, ours + mistral
        found.append(Slot(name, f"{hf}.weight", f"{mistral}.weight", shape, layer, True, rope))
        switched_on = family.bias_switches and switch in family.defaults and config[switch]
        if switched_on or name.endswith(family.biased):
            bias = f"{name}.bias", f"{hf}.bias", f"{mistral}.bias"
            found.append(Slot(*bias, shape[:1], layer, False, rope))

    dense("attention_norm", "input_layernorm", (hidden,))
    dense("ffn_norm", "post_attention_layernorm", (hidden,))
    for letter, shape, rope in (
        ("q", (heads * head, hidden), heads),
        ("k", (kv_heads * head, hidden), kv_heads),
        ("v", (kv_heads * head, hidden), 0),
        ("o", (hidden, heads * head), 0),
    ):
        name = f"attention.w{letter}"
        matrix(name, f"self_attn.{letter}_proj", name, shape, "attention_bias", rope)
        if rope and family.head_norms:
            dense(f"attention.{letter}_norm", f"self_attn.{letter}_norm", (head,))

    experts = expert_count(config)
    if experts:
        dense("feed_forward.gate", "block_sparse_moe.gate", (experts, hidden))
    for expert in range(experts or 1):
        for w, role, shape in (
            ("w1", "gate", (inner, hidden)),
            ("w2", "down", (hidden, inner)),
            ("w3", "up", (inner, hidden)),
        ):
            name = f"feed_forward.experts.{expert}.{w}"
            hf = f"block_sparse_moe.experts.{expert}.{w}" if experts else f"mlp.{role}_proj"
            matrix(name, hf, name if experts else f"feed_forward.{w}", shape, "mlp_bias")
    return found
