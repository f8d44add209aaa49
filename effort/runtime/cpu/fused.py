"""When a model's blocks can run as one program, and that program's place in mlx-lm's graph."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models import llama
from mlx_lm.models.cache import KVCache, RotatingKVCache

from effort.backends.cpu import block as kernels
from effort.backends.cpu.planes.resident import pieces
from effort.backends.cpu.workspace import Workspace
from effort.runtime.cpu.program import BRIEF_TOKENS, Pass, linears_of, resident_of
from effort.runtime.model.rope import GrowingAttention


def fuse(model: llama.LlamaModel) -> None:
    args = model.args
    whole_vectors = not (args.hidden_size % kernels.LANES or args.head_dim % kernels.LANES)
    if whole_vectors and all(map(resident_of, linears_of(model.layers))):
        model.__class__, model.runner = FusedModel, Runner(model)


class FusedModel(llama.LlamaModel):
    def __call__(
        self, inputs: mx.array, cache: Any = None, input_embeddings: mx.array | None = None
    ) -> mx.array:
        given = input_embeddings is not None
        if given or len(inputs) != 1 or not self.runner.takes(self, inputs.shape[1], cache):
            return super().__call__(inputs, cache, input_embeddings)
        hidden = np.asarray(self.embed_tokens(inputs))[0]
        return mx.array(self.runner.run(self, hidden, cache or [KVCache() for _ in self.layers]))


class Runner:
    def __init__(self, model: Any) -> None:
        self._linears = linears_of(model.layers)
        # The program has its own copy of these. An adapter, for one, replaces some of them.
        self._built_from = [(m, key, value) for m in model.modules() for key, value in m.items()]
        self._residents = list(filter(None, map(resident_of, self._linears)))
        costs = [linear.projection.cost for linear in self._linears]
        self._costs = {cost: np.flatnonzero([c == cost for c in costs]) for cost in set(costs)}
        self._passes: dict[tuple[int, bool], Pass] = {}
        # For each cache, its arrays and its length as the last pass left them.
        self._left: weakref.WeakKeyDictionary[Any, tuple[Any, ...]] = weakref.WeakKeyDictionary()
        self._rotation = model.layers[0].self_attn.rope.rotation
        self._steady_speeds = self._rotation.speeds(1)

    def takes(self, model: Any, tokens: int, cache: Sequence[Any] | None) -> bool:
        """Not with an adapter, a window that has begun to slide, or another kind of cache."""
        offset = cache[0].offset if cache else 0
        for layer in cache or ():
            if type(layer) not in (KVCache, RotatingKVCache) or layer.offset != offset:
                return False
            if layer.keys is not None and layer.keys.dtype != mx.float32:
                return False
            if type(layer) is RotatingKVCache and offset + tokens > layer.max_size:
                return False
        if not tokens or (model.swa_idx is not None and offset + tokens > model.sliding_window):
            return False
        return all(owner.get(key) is value for owner, key, value in self._built_from)

    def run(self, model: Any, hidden: np.ndarray, cache: Sequence[Any]) -> np.ndarray:
        """The normed last hidden state, `[1, tokens, width]`."""
        dial, offset, tokens = self._linears[0].dial, cache[0].offset, len(hidden)
        as_prompt = all(r.as_prompt(tokens, dial.effort) for r in self._residents)
        turns, scales = self._positions(model.layers[0].self_attn, offset, tokens)
        out = np.empty((1, *hidden.shape), np.float32)
        with Workspace.lock:
            held = self._make_room(model.args, cache, tokens)
            for some in pieces(tokens, kernels.MOST_TOKENS):
                step = self._pass(model, some.stop - some.start, as_prompt)
                step.hidden[:], step.caches[:], step.effort[0] = hidden[some], held, dial.effort
                step.turns[:], step.scales[:] = turns[some], scales[some]
                step.position[0] = offset + some.start
                step.run()
                out[0, some] = step.normed
                for cost, which in self._costs.items() if dial.meter else ():
                    counts = step.rows_read[which]
                    dial.meter.count(float(counts.sum()), counts.size, cost)
        return out

    def _pass(self, model: Any, tokens: int, as_prompt: bool) -> Pass:
        step = self._passes.get((tokens, as_prompt)) or Pass(model, tokens, as_prompt)
        if tokens <= BRIEF_TOKENS:
            self._passes[tokens, as_prompt] = step
        return step

    def _positions(self, attention: Any, offset: int, tokens: int) -> tuple[np.ndarray, np.ndarray]:
        rotation, length = self._rotation, offset + tokens
        steady = length <= rotation.steady_length
        speeds = self._steady_speeds if steady else rotation.speeds(length)
        angles = np.arange(offset, length)[:, None] * speeds
        scales = np.full(tokens, attention.scale)
        if isinstance(attention, GrowingAttention):
            scales *= np.asarray(attention.query_scale(offset, tokens)).reshape(-1)
        return np.hstack([np.cos(angles), np.sin(angles)]) * rotation.magnitude, scales

    def _make_room(self, args: Any, cache: Sequence[Any], tokens: int) -> list[tuple[int, ...]]:
        """Lengthen each layer's cache, and say where the kernels may write in it.

        MLX's arrays share memory with their copies. Writing zeros through MLX leaves the memory
        this cache's own, so the kernels can fill it in. A cache that is just as the last pass left
        it needs no more than a new length: no copy of it can be longer than it is.
        """
        changed: list[mx.array] = []
        for layer in cache:
            keys, values, offset = self._left.get(layer, (None, None, -1))
            untouched = keys is layer.keys and values is layer.values and offset == layer.offset
            if (
                untouched
                and type(layer) is KVCache
                and layer.offset + tokens <= layer.keys.shape[2]
            ):
                layer.offset += tokens
            else:
                shape = (1, args.num_key_value_heads, tokens, args.head_dim)
                layer.update_and_fetch(mx.zeros(shape), mx.zeros(shape))
                changed += layer.keys, layer.values
            self._left[layer] = layer.keys, layer.values, layer.offset
        if changed:
            mx.eval(changed)
        views = [(np.asarray(layer.keys), np.asarray(layer.values)) for layer in cache]
        assert all(k.flags.c_contiguous and v.flags.c_contiguous for k, v in views)
        return [(k.ctypes.data, v.ctypes.data, k[0, 0].size) for k, v in views]
