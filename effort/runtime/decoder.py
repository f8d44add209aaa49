"""A transformer's layers, read from mlx-lm's modules, for the CPU's and Metal's routes to run.

A module with a part that is not understood is refused, and the model then takes mlx-lm's graph.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import RotatingKVCache, make_prompt_cache

from effort.runtime.model.rope import GrowingAttention
from effort.runtime.model.route import Unsupported
from effort.runtime.model.styles import STYLES, WRAPPERS, Style

Linear = Any  # what a route makes of a linear layer. It has `outputs` and `inputs`


def no_step(what: str) -> Unsupported:
    return Unsupported(f"effort's own route has no step for {what}")


class Norm(NamedTuple):
    """A layer norm if it has `biases`, and else an RMS norm, of each `size` values of a row."""

    size: int
    weights: np.ndarray  # for the whole row
    biases: np.ndarray | None
    eps: float


class Attention(NamedTuple):
    inputs: tuple[Linear, ...]  # q, k and v, or the three as one
    output: Linear
    heads: int
    kv_heads: int
    size: int  # of a head
    scale: float  # of the queries
    norms: tuple[Norm, ...]  # of the queries and of the keys, or none
    rope: Any  # a module, or None
    growing: GrowingAttention | None  # if the scale grows with the position
    window: int | None
    cap: float  # of the scores, or zero
    sinks: np.ndarray | None


class FeedForward(NamedTuple):
    inputs: tuple[Linear, ...]  # gate and up, the two as one, or up alone
    output: Linear
    activation: str

    @property
    def gated(self) -> bool:
        return sum(each.outputs for each in self.inputs) > self.output.inputs


class Mixture(NamedTuple):
    router: Linear
    top_k: int
    softmax_of_all: bool  # the experts, and not only of the chosen
    experts: FeedForward
    shared: tuple[FeedForward, Linear] | None  # an expert for every token, and its gate


class Branch(NamedTuple):
    """A step that adds to the residual stream. A `parallel` one takes the last branch's input."""

    before: Norm | None
    body: Any  # an `Attention`, a `FeedForward` or a `Mixture`
    after: Norm | None
    parallel: bool = False


class Decoder(NamedTuple):
    embeddings: Any
    learned_positions: Any  # GPT-2's, or None
    embedding_scale: float
    branches: list[Branch]  # two for each layer
    residual_scale: float
    norm: Norm
    head: Any  # None where the embeddings serve as they are
    logit_scale: float
    logit_cap: float

    @property
    def width(self) -> int:
        return len(self.norm.weights)

    @property
    def attentions(self) -> list[Attention]:
        return [each.body for each in self.branches[::2]]


def read(model: Any, linear: Callable[[Any], Linear]) -> Decoder:
    top = getattr(model, "graph", model)
    top = top.language_model if _family(top) in WRAPPERS else top
    if (style := STYLES.get(_family(top))) is None:
        raise Unsupported(f"effort's own route does not know the layers of {model.model_type}")
    reader, parts, branches = _Reader(style, top.args, linear), _Parts(top.model), []
    table, learned = parts.take("embed_tokens", "wte"), parts.take("wpe")
    norm = parts.take("norm", "ln_f")
    parts.finish()
    for block, cache in zip(model.layers, make_prompt_cache(model), strict=True):
        window = top.model.sliding_window if getattr(block, "use_sliding", False) else None
        window = cache.max_size if isinstance(cache, RotatingKVCache) else window
        branches += reader.branches(block, getattr(block, "imposed_window", None) or window)
    return Decoder(
        table,
        learned,
        float(style.embedding_scale(top.args)),
        branches,
        float(style.residual_scale(top.args)),
        reader.norm(norm, norm.weight.size),
        top.get("lm_head", table.get("head")),
        style.logit_scale(top.args),
        style.logit_cap(top.args),
    )


def _family(module: Any) -> str:
    """The name of mlx-lm's module. effort's own graphs extend its Llama."""
    package, _, name = type(module).__module__.rpartition(".")
    return "llama" if package.startswith("effort.") else name


def _setting(module: Any, *names: str) -> Any:
    return next((getattr(module, name) for name in names if hasattr(module, name)), None)


class _Parts:
    """A module's children and arrays. Each must be taken, so that none is passed over."""

    def __init__(self, module: Any) -> None:
        self._left = {k: v for k, v in module.items() if isinstance(v, nn.Module | mx.array)}

    def take(self, *names: str | None) -> Any:
        """The first of these that the module has, or None."""
        return next((self._left.pop(name) for name in names if name in self._left), None)

    def take_all(self, *names: str) -> list[Any]:
        return [self._left.pop(name) for name in names if name in self._left]

    def finish(self) -> None:
        for name in self._left:
            raise no_step(f"its {name}")


class _Reader(NamedTuple):
    style: Style
    args: Any
    linear: Callable[[Any], Linear]

    def norm(self, module: Any, width: int) -> Norm:
        """Its weights span the row or one head, or have an axis for the heads."""
        kind = type(module).__name__
        if "weight" not in module or not ("RMS" in kind or "Layer" in kind):
            raise no_step(f"a {kind}")
        weights = np.asarray(module.weight.astype(mx.float32) + self.style.norm_offset)
        biases = np.resize(module.get("bias", np.float32(0)), width) if "Layer" in kind else None
        return Norm(weights.shape[-1], np.resize(weights, width), biases, float(module.eps))

    def branches(self, block: Any, window: int | None) -> list[Branch]:
        parts, names = _Parts(block), self.style.norms
        attention = self.attention(parts.take("self_attn", "attn"), window)
        mlp, width = parts.take("mlp", "block_sparse_moe"), attention.output.outputs
        body = self.mixture(mlp) if "switch_mlp" in mlp or "experts" in mlp else self.mlp(mlp)
        parallel = getattr(block, "use_parallel_residual", names[0] and names[0] == names[2])
        norms = [None if m is None else self.norm(m, width) for m in map(parts.take, names)]
        parts.finish()
        second = Branch(norms[2], body, norms[3], bool(parallel))
        return [Branch(norms[0], attention, norms[1]), second]

    def attention(self, module: Any, window: int | None) -> Attention:
        parts = _Parts(module)
        linears = parts.take_all("q_proj", "k_proj", "v_proj", "qkv_proj", "c_attn")
        inputs = tuple(map(self.linear, linears))
        output = self.linear(parts.take("o_proj", "c_proj"))
        heads = _setting(module, "n_heads", "num_attention_heads", "num_heads", "n_head")
        size = output.inputs // heads
        kv_width = (sum(each.outputs for each in inputs) - output.inputs) // 2
        norms = tuple(map(self.norm, parts.take_all("q_norm", "k_norm"), (output.inputs, kv_width)))
        rope, sinks = parts.take("rope"), parts.take("sinks")
        parts.finish()
        return Attention(
            inputs,
            output,
            heads,
            kv_width // size,
            size,
            float(_setting(module, "scale", "sm_scale") or size**-0.5),
            norms,
            rope if type(rope).__name__ != "NoPE" and self.style.uses_rope(module) else None,
            module if isinstance(module, GrowingAttention) else None,
            window,
            float(self.style.score_cap(self.args)),
            None if sinks is None else np.array(sinks),
        )

    def mlp(self, module: Any) -> FeedForward:
        parts = _Parts(module)
        inputs = parts.take_all("gate_proj", "up_proj", "gate_up_proj", "c_fc")
        output = self.linear(parts.take("down_proj", "c_proj"))
        parts.take("activation")  # which the style names
        parts.finish()
        return FeedForward(tuple(map(self.linear, inputs)), output, self.style.activation)

    def mixture(self, module: Any) -> Mixture:
        parts = _Parts(module)
        router, experts = parts.take("gate", "router"), parts.take("switch_mlp", "experts")
        shared = parts.take_all("shared_expert", "shared_expert_gate")
        parts.finish()
        return Mixture(
            self.linear(router.get("layer", router)),
            _setting(module, "top_k", "num_experts_per_tok") or router.top_k,
            self.style.softmax_of_all(self.args),
            self.mlp(experts),
            (self.mlp(shared[0]), self.linear(shared[1])) if shared else None,
        )
