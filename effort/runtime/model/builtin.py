"""The built-in families: mlx-lm's Llama, with another attention or Mixtral's experts in it.

mlx-lm's own Mixtral ignores `head_dim` and rope scaling, and its Qwen graphs sliding windows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx_lm.models import llama, mixtral, qwen3

from effort.families import layout, rope
from effort.families.config import Config, expert_count, family_of, windows
from effort.runtime.model.base import Dense, Model, Project
from effort.runtime.model.embeddings import Embeddings, Head
from effort.runtime.model.layers import BucketLinear, Projection
from effort.runtime.model.rope import GrowingAttention, Rope

_ATTENTION = {"wq": "q_proj", "wk": "k_proj", "wv": "v_proj", "wo": "o_proj"}
_FEED_FORWARD = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


def _give_experts(block: Any, config: Config) -> None:
    """Llama's block calls them `mlp`. Adapters know them by their place in mlx-lm's Mixtral."""
    del block["mlp"]
    block.block_sparse_moe = mixtral.MixtralSparseMoeBlock(mixtral.ModelArgs.from_dict(config))
    vars(block)["mlp"] = block.block_sparse_moe


class BuiltInModel(Model, llama.Model):
    def __init__(
        self,
        config: Config,
        dense: Dense,
        project: Project,
        head: Projection | None = None,
    ) -> None:
        args = llama.ModelArgs.from_dict(config | {"layer_types": None, "rope_scaling": None})
        llama.Model.__init__(self, args)  # its random weights are lazy, and never computed
        self.set_up(config)
        rotation = rope.of_whole_heads(config, "the model's config")
        self._set_windows(config)
        slots = {slot.name: slot for slot in layout.layer_slots(config, 0)}
        bucketed = None if head is None else BucketLinear(head, self.dial)
        tied = layout.HEAD not in slots
        self.model.embed_tokens = Embeddings(
            dense(slots[layout.EMBEDDINGS]), bucketed if tied else None
        )
        self.model.norm.weight = mx.array(dense(slots[layout.FINAL_NORM]), mx.float32)
        if not tied:
            self.lm_head = Head(dense(slots[layout.HEAD])) if bucketed is None else bucketed
        for number, block in enumerate(self.layers):
            if family_of(config).head_norms:
                block.self_attn = qwen3.Attention(args)
            if family_of(config).growing_queries:
                block.self_attn = GrowingAttention(args, rotation)
            block.self_attn.rope = Rope(rotation)
            if expert_count(config):
                _give_experts(block, config)
            self._fill(block, config, number, dense, project)
        self.finish()
        mx.eval(self.parameters())

    def logits(self, tokens: mx.array, cache: Any, **options: Any) -> mx.array:
        return llama.Model.__call__(self, tokens, cache, **options)

    def read(self, tokens: mx.array, cache: Sequence[Any]) -> None:
        self.model(tokens, cache)

    def _set_windows(self, config: Config) -> None:
        """After the fact, since Llama's constructor insists on one layer without a window."""
        sliding = [window is not None for window in windows(config)]
        for block, slides in zip(self.layers, sliding, strict=True):
            block.use_sliding = slides
        self.model.swa_idx = sliding.index(True) if any(sliding) else None
        self.model.fa_idx = 0 if all(sliding) else sliding.index(False)

    def _fill(
        self,
        block: Any,
        config: Config,
        number: int,
        dense: Dense,
        project: Project,
    ) -> None:
        slots = {
            s.name.removeprefix(f"layers.{number}."): s for s in layout.layer_slots(config, number)
        }

        def small(name: str) -> mx.array | None:
            return mx.array(dense(slots[name]), mx.float32) if name in slots else None

        def linear(*names: str) -> BucketLinear:
            projection = project([slots[name] for name in names])
            return BucketLinear(projection, self.dial, small(f"{names[0]}.bias"))

        for name, owner, attribute in (
            ("attention_norm", block, "input_layernorm"),
            ("ffn_norm", block, "post_attention_layernorm"),
            ("attention.q_norm", block.self_attn, "q_norm"),
            ("attention.k_norm", block.self_attn, "k_norm"),
            ("feed_forward.gate", block.mlp, "gate"),
        ):
            if name in slots:
                owner[attribute].weight = small(name)
        for w, attribute in _ATTENTION.items():
            block.self_attn[attribute] = linear(f"attention.{w}")
        experts = expert_count(config)
        for w, attribute in _FEED_FORWARD.items():
            names = [f"feed_forward.experts.{expert}.{w}" for expert in range(experts or 1)]
            (block.mlp.switch_mlp if experts else block.mlp)[attribute] = linear(*names)
