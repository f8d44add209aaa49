"""All the blocks of a Planes model as one program for the CPU's threads.

A token of a small model is a few milliseconds of reading memory. Going back to Python or to MLX
between its hundreds of products would take longer than that.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from effort.backends.cpu import block as kernels
from effort.backends.cpu.multiplier import CpuProduct
from effort.backends.cpu.planes.resident import Operands, PlanesResident
from effort.backends.cpu.pool import Phase, Program
from effort.runtime.model.layers import BucketLinear

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
FEED_FORWARD = ("gate_proj", "up_proj", "down_proj")
BRIEF_TOKENS = 8  # up to here, a pass is a reply or the check of a draft


def linears_of(blocks: Sequence[Any]) -> list[Any]:
    found: list[Any] = []
    for block in blocks:
        found += map(block["self_attn"].get, ATTENTION)
        found += map(block.mlp.get, FEED_FORWARD)
    return found


def resident_of(linear: Any) -> PlanesResident | None:
    product = linear.projection.product if type(linear) is BucketLinear else None
    resident = product.residents[0] if isinstance(product, CpuProduct) else None
    return resident if isinstance(resident, PlanesResident) else None


class Pass:
    """The program for so many tokens. Fill its arrays, `run` it, and read `normed`."""

    def __init__(self, model: Any, tokens: int, as_prompt: bool) -> None:
        args, self._tokens, self._as_prompt = model.args, tokens, as_prompt
        linears = linears_of(model.layers)
        self._work = self._resident(linears[0]).work
        self.hidden = self._work.scratch("hidden", (tokens, args.hidden_size), np.float32)
        self.normed = self._work.scratch("normed", self.hidden.shape, np.float32)
        self.turns = np.empty((tokens, args.head_dim), np.float32)  # cosines, then sines
        self.scales = np.empty(tokens, np.float32)  # of the queries
        self.caches = np.empty((len(model.layers), 3), np.int64)  # see `kernels.remember`
        self.position, self.effort = np.zeros(1, np.int64), np.ones(1)
        self.rows_read = np.zeros((len(linears), tokens), np.uint32)
        self._counts = iter(self.rows_read)

        self._change = self._work.scratch("zeros", (1, args.hidden_size), np.float32), 0
        layers = [
            self._attention(block, cache, args) + self._feed_forward(block)
            for block, cache in zip(model.layers, self.caches, strict=True)
        ]
        layers[-1].append(self._add_and_norm(model.norm))
        # A long pass comes back to Python after each layer, where Ctrl-C can stop it.
        brief = tokens <= BRIEF_TOKENS
        parts = [list(itertools.chain(*layers))] if brief else layers
        self._programs = [Program(phases, brief) for phases in parts]

    def run(self) -> None:
        for program in self._programs:
            self._work.start(program)

    @staticmethod
    def _resident(linear: Any) -> PlanesResident:
        resident = resident_of(linear)
        assert resident is not None
        return resident

    def _products(self, x: np.ndarray, owner: Any, *names: str) -> tuple[list[Phase], list[Any]]:
        """Products of one input go side by side, so that they share each wait."""
        each, results = [], []
        for lane, name in enumerate(names):
            resident, bias = self._resident(owner[name]), owner[name].get("bias")
            y = resident.results(name, self._tokens)
            if bias is not None:
                bias = np.pad(np.asarray(bias), (0, y.shape[1] - resident.outputs))
            given = Operands(x, y, self.effort, next(self._counts), bias, lane)
            each.append(resident.phases(given, self._as_prompt))
            results.append(y)
        return [list(itertools.chain(*together)) for together in zip(*each, strict=True)], results

    def _add_and_norm(self, norm: Any) -> Phase:
        hidden, weight = (self.hidden, self.hidden.shape[1]), np.array(norm.weight)
        job = kernels.add_and_norm(*hidden, *self._change, weight, float(norm.eps), self.normed)
        return [(job, self._tokens)]

    def _attention(self, block: Any, cache: np.ndarray, args: Any) -> list[Phase]:
        module, tokens = block.self_attn, self._tokens
        heads, kv_heads = args.num_attention_heads, args.num_key_value_heads
        first = self._add_and_norm(block.input_layernorm)
        projecting, (q, k, v) = self._products(self.normed, module, *ATTENTION[:3])
        shape = {"size": args.head_dim, "normed": "q_norm" in module}
        q_norm, k_norm = (
            (np.array(module[name].weight), float(module[name].eps))
            if name in module
            else (self.scales, 0.0)  # never read
            for name in ("q_norm", "k_norm")
        )
        mixed = self._work.scratch("mixed", q.shape, np.float32)
        held = cache, self.position
        remember = kernels.remember(k, v, k.shape[1], tokens, self.turns, *k_norm, *held, **shape)
        attend = kernels.attend(
            q, q.shape[1], tokens, self.turns, *q_norm, self.scales, *held, heads // kv_heads,
            mixed, **shape,
        )  # fmt: skip
        mixing, (change,) = self._products(mixed, module, "o_proj")
        self._change = change, change.shape[1]
        return [first, *projecting, [(remember, kv_heads)], [(attend, heads)], *mixing]

    def _feed_forward(self, block: Any) -> list[Phase]:
        first = self._add_and_norm(block.post_attention_layernorm)
        widening, (gates, ups) = self._products(self.normed, block.mlp, *FEED_FORWARD[:2])
        width = self._resident(block.mlp.gate_proj).outputs
        gating = kernels.gate(gates, ups, gates.shape[1], width)
        narrowing, (change,) = self._products(gates, block.mlp, "down_proj")
        self._change = change, change.shape[1]
        tasks = self._tokens * -(-width // kernels.GATE_RUN)
        return [first, *widening, [(gating, tasks)], *narrowing]
