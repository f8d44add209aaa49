"""What a loaded model of any family offers, besides what mlx-lm expects of one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from effort.backends.cpu.multiplier import CpuProduct
from effort.backends.cpu.native import announcing
from effort.families.config import Config
from effort.families.layout import Slot
from effort.formats import selection
from effort.runtime.model import longrope
from effort.runtime.model.graph_route import GraphRoute
from effort.runtime.model.layers import BucketLinear, Dial, Projection
from effort.runtime.model.route import Route

Dense = Callable[[Slot], np.ndarray]  # a slot's values
Project = Callable[[Sequence[Slot]], Projection]  # from its slots, one per expert


class Model(nn.Module):
    """`graphs.build` makes one."""

    config: Config

    def set_up(self, config: Config) -> None:
        vars(self)["config"] = config  # MLX would search a dict attribute for parameters
        self.dial, self.device = Dial(), mx.default_device()
        self.model_type: str = config["model_type"]
        self.vocabulary: int = config["vocab_size"]
        self.context: int | None = config["max_position_embeddings"]

    @property
    def effort(self) -> float:
        """The share of the bucket rows that each product reads. It can change between tokens."""
        return self.dial.effort

    @effort.setter
    def effort(self, value: float) -> None:
        self.dial.effort = selection.check_effort(value)

    def finish(self) -> None:
        """Once every module is in place."""
        self.rope_switch = longrope.switch_of(self)
        self.eval()
        self.choose_route(lambda model: GraphRoute(model, "no other was chosen"))

    def choose_route(self, choose: Callable[[Model], Route]) -> None:
        """`choose` is asked again whenever a module or a parameter has been replaced."""
        parts = [(m, key, value) for m in self.modules() for key, value in m.items()]
        vars(self).update(_choose=choose, _route=choose(self), _route_parts=parts)

    @property
    def route(self) -> Route:
        if not all(owner.get(key) is value for owner, key, value in self._route_parts):
            self.choose_route(self._choose)
        return self._route

    def logits(self, tokens: mx.array, cache: Any, **options: Any) -> mx.array:
        """Run mlx-lm's graph."""
        raise NotImplementedError

    def read(self, tokens: mx.array, cache: Sequence[Any]) -> None:
        """Run all of that graph but the head."""
        raise NotImplementedError

    def __call__(self, inputs: mx.array, cache: Any = None, **options: Any) -> mx.array:
        with mx.stream(self.device):
            if self.rope_switch and cache:
                longrope.prepare(inputs, cache, self.rope_switch, self._read)
            return cast(mx.array, self.route.with_layer_caches(inputs, cache, **options))

    def prefill(self, tokens: Sequence[int], cache: Sequence[Any], effort: float = 1.0) -> None:
        """Read tokens into the cache at their own effort. The head and the meter take no part."""
        with self.dial.turned(effort), mx.stream(self.device):
            if self.rope_switch:
                longrope.prepare(mx.array([tokens]), cache, self.rope_switch, self._read)
            self._read(mx.array([tokens]), cache)
            mx.eval([layer.state for layer in cache])

    def _read(self, tokens: mx.array, cache: Sequence[Any]) -> None:
        self.route.with_layer_caches(tokens, cache, logits=False)

    def warm_up(self, say: Callable[[str], None]) -> None:
        """Compile the kernels now, so that no figure of speed includes it."""
        with announcing(say):
            for module in self.modules():
                product = module.projection.product if isinstance(module, BucketLinear) else None
                if isinstance(product, CpuProduct):
                    product.resident.compile()
            self.route.warm_up()
