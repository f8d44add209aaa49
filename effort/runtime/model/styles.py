"""The families whose layers the fast routes know, by the name of mlx-lm's module.

A style says what a family's code does that its modules do not show. The tests run each one beside
mlx-lm's own graph.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx

_IN, _MID = "input_layernorm", "post_attention_layernorm"
_AFTER = (None, _MID, None, "post_feedforward_layernorm")
_AROUND = (_IN, _MID, "pre_feedforward_layernorm", "post_feedforward_layernorm")
_SIDE_BY_SIDE = (_IN, None, _IN, None)


class Style(NamedTuple):
    """A function takes the family's `args`, but for `uses_rope`, which takes an attention."""

    # Before and after the attention, and before and after the feed-forward layer. Where the two
    # share their first norm, they run side by side.
    norms: tuple[str | None, ...] = (_IN, None, _MID, None)
    norm_offset: float = 0.0  # added to each norm's weights
    activation: str = "silu"
    embedding_scale: Callable[[Any], float] = lambda args: 1.0
    residual_scale: Callable[[Any], float] = lambda args: 1.0
    logit_scale: Callable[[Any], float] = lambda args: 1.0
    logit_cap: Callable[[Any], float] = lambda args: 0.0
    score_cap: Callable[[Any], float] = lambda args: 0.0
    softmax_of_all: Callable[[Any], bool] = lambda args: False  # the experts, not just the chosen
    uses_rope: Callable[[Any], bool] = lambda attention: True


_GEMMA = Style(norm_offset=1.0, activation="gelu", embedding_scale=lambda a: a.hidden_size**0.5)
_GRANITE = Style(
    embedding_scale=lambda args: args.embedding_multiplier,
    residual_scale=lambda args: args.residual_multiplier,
    logit_scale=lambda args: 1 / args.logits_scaling,
)
_COHERE = Style(_SIDE_BY_SIDE, logit_scale=lambda args: args.logit_scale)
_MAY_RESCALE = Style(softmax_of_all=lambda args: not args.norm_topk_prob)

STYLES = {
    "cohere": _COHERE,
    "cohere2": _COHERE._replace(uses_rope=lambda attention: attention.use_sliding_window),
    "ernie4_5": Style(),
    "exaone4": Style(_AFTER, uses_rope=lambda attention: attention.use_rope),
    "gemma": _GEMMA,
    "gemma2": _GEMMA._replace(
        norms=_AROUND,
        activation="gelu_tanh",
        logit_cap=lambda args: args.final_logit_softcapping,
        score_cap=lambda args: args.attn_logit_softcapping,
    ),
    "gemma3_text": _GEMMA._replace(
        norms=_AROUND,
        activation="gelu_tanh",
        embedding_scale=lambda args: float(mx.array(args.hidden_size**0.5, mx.bfloat16)),
    ),
    "glm": Style(),
    "glm4": Style((_IN, "post_self_attn_layernorm", _MID, "post_mlp_layernorm")),
    "gpt2": Style(("ln_1", None, "ln_2", None), activation="gelu_tanh"),
    "gpt_oss": Style(activation="clamped"),
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "helium": Style(),
    "llama": Style(),
    "olmo2": Style(_AFTER),
    "olmo3": Style(_AFTER),
    "olmoe": _MAY_RESCALE,
    "phi3": Style(),
    "qwen2": Style(),
    "qwen2_moe": Style(softmax_of_all=lambda args: True),
    "qwen3": Style(),
    "qwen3_moe": _MAY_RESCALE,
    "seed_oss": Style(),
    "smollm3": Style(),
    "stablelm": Style(),
    "starcoder2": Style(activation="gelu"),
}

# These only pass the tokens on to a `language_model`.
WRAPPERS = ("gemma3", "qwen2_vl", "qwen3_vl", "qwen3_vl_moe")
