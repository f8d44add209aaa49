"""Every tensor that a model has: its shape, its layer, and its name in each layout."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from effort.families.config import FAMILIES, Config, Family, expert_count
from effort.families.generic import manifest
from effort.io.arrays import F16, Shape
from effort.io.tensorfile import DTYPES

EMBEDDINGS, HEAD, FINAL_NORM = "tok_embeddings.core", "output.core", "model.norm"
PER_LAYER_TABLE = "embed_tokens_per_layer.weight"  # Gemma 3n's: it can outweigh all the buckets
HEAD_MATRIX = "output"  # the head, in a format that stores it as buckets


class Slot(NamedTuple):
    """One tensor of a model. Each expert's matrix is a slot of its own."""

    name: str  # in bucket files; a matrix's tensors are `<name>.buckets` and so on
    hf_name: str
    mistral_name: str
    shape: Shape
    layer: int  # whose shard holds it
    bucketed: bool = False
    rope_heads: int = 0  # for q and k, whose rows Mistral's layout and GGUF order differently
    dtype: np.dtype = F16  # as it is stored, if it is dense
    # In mlx-lm's graph: a dense parameter, or a matrix's module, which a stack's experts share.
    # The embeddings and the head have theirs in `config.Architecture`.
    path: str | None = None

    @property
    def in_attention(self) -> bool:
        return ".attention." in self.name


def slots(config: Config) -> list[Slot]:
    """Every tensor of the model, in the order that they are stored."""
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
    if not (family := FAMILIES.get(config["model_type"])):
        return list(_recorded_slots(config, layer))
    found = _outer_slots(config) if layer == 0 else []
    return found + sorted(_inner_slots(config, family, layer), key=lambda slot: slot.bucketed)


def expert_name(stack: str, expert: int) -> str:
    return f"{stack}.experts.{expert}"


def _recorded_slots(config: Config, layer: int) -> Iterator[Slot]:
    """A generic family's tensors have mlx-lm's names."""
    for entry in manifest.entries(config, layer):
        name, shape = entry.name, tuple(entry.shape)
        if entry.kind == manifest.MATRIX:
            experts = range(shape[0]) if len(shape) == 3 else ()
            for n in [expert_name(name, expert) for expert in experts] or [name]:
                yield Slot(n, n, n, shape[-2:], layer, True, path=name)
        else:
            path = None if name in (EMBEDDINGS, HEAD) else name
            yield Slot(name, name, name, shape, layer, dtype=DTYPES[entry.kind], path=path)


def _outer_slots(config: Config) -> list[Slot]:
    table = config["vocab_size"], config["hidden_size"]
    norm = "model.norm.weight"
    found = [
        Slot(EMBEDDINGS, "model.embed_tokens.weight", "tok_embeddings.weight", table, 0),
        Slot(FINAL_NORM, norm, "norm.weight", table[1:], 0, path=norm),
    ]
    if not config["tie_word_embeddings"]:
        found.append(Slot(HEAD, "lm_head.weight", "output.weight", table, 0))
    return found


def _inner_slots(config: Config, family: Family, layer: int) -> list[Slot]:
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    ours, theirs = f"layers.{layer}.", f"model.layers.{layer}."
    found: list[Slot] = []

    def dense(name: str, hf: str, shape: Shape) -> None:
        hf = f"{theirs}{hf}.weight"
        found.append(Slot(ours + name, hf, f"{ours}{name}.weight", shape, layer, path=hf))

    def matrix(name: str, hf: str, mistral: str, path: str, shape: Shape, rope: int = 0) -> None:
        name, hf, mistral, path = ours + name, theirs + hf, ours + mistral, theirs + path
        names = name, f"{hf}.weight", f"{mistral}.weight"
        found.append(Slot(*names, shape, layer, True, rope, path=path))
        switch = "attention_bias" if ".attention." in name else "mlp_bias"
        switched_on = family.bias_switches and switch in family.defaults and config[switch]
        if switched_on or name.endswith(family.biased):
            bias = f"{name}.bias", f"{hf}.bias", f"{mistral}.bias"
            found.append(Slot(*bias, shape[:1], layer, False, rope, path=f"{path}.bias"))

    dense("attention_norm", "input_layernorm", (hidden,))
    dense("ffn_norm", "post_attention_layernorm", (hidden,))
    for letter, shape, rope in (
        ("q", (heads * head, hidden), heads),
        ("k", (kv_heads * head, hidden), kv_heads),
        ("v", (kv_heads * head, hidden), 0),
        ("o", (hidden, heads * head), 0),
    ):
        name, hf = f"attention.w{letter}", f"self_attn.{letter}_proj"
        matrix(name, hf, name, hf, shape, rope)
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
            if experts:
                hf = f"block_sparse_moe.experts.{expert}.{w}"
                matrix(name, hf, name, f"block_sparse_moe.switch_mlp.{role}_proj", shape)
            else:
                matrix(name, f"mlp.{role}_proj", f"feed_forward.{w}", f"mlp.{role}_proj", shape)
    return found
