"""A loaded model of any family: what mlx-lm expects of one, with an effort and a route."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from effort.backends.cpu.multiplier import CpuMatmul
from effort.backends.cpu.native import announcing
from effort.families.config import Config, architecture
from effort.families.generic import classes
from effort.formats import selection
from effort.runtime.model import longrope
from effort.runtime.model.graph_route import GraphRoute
from effort.runtime.model.layers import BucketLinear, Dial, HeadReached
from effort.runtime.model.route import Route, Unsupported


class Model(nn.Module):
    """It shares the children of mlx-lm's `graph`, so modules have the paths that adapters name."""

    config: Config
    graph: Any

    def __init__(self, config: Config, graph: Any, head: Any, dial: Dial) -> None:
        super().__init__()
        # As ordinary attributes, MLX would search these for parameters.
        arguments = architecture(config).arguments
        vars(self).update(config=config, graph=graph, _head=head, _arguments=arguments)
        self.dial, self.device = dial, mx.default_device()
        self.model_type: str = config["model_type"]
        self.vocabulary: int = config["vocab_size"]
        self.context: int | None = config["max_position_embeddings"]
        for name, part in graph.children().items():
            if part or isinstance(part, nn.Module):  # a module without parameters is an empty dict
                self[name] = graph[name]
        self.rope_switch = longrope.switch_of(self)
        self.eval()
        self.choose_route(lambda model: GraphRoute(model, "no other was chosen"))

    def __setitem__(self, name: str, part: Any) -> None:
        """A child that is replaced here, as by an adapter, is replaced in the graph too."""
        super().__setitem__(name, part)
        self.graph[name] = part

    @property
    def layers(self) -> list[Any]:
        return self.graph.layers

    @property
    def args(self) -> Any:
        return self.graph.args

    def make_cache(self) -> list[Any]:
        return make_prompt_cache(self.graph)

    @property
    def effort(self) -> float:
        """The share of the bucket rows that each matmul reads. It can change between tokens."""
        return self.dial.effort

    @effort.setter
    def effort(self, value: float) -> None:
        self.dial.effort = selection.check_effort(value)

    def choose_route(self, choose: Callable[[Model], Route]) -> None:
        """Take the route that `choose` makes, or else the graph. A replaced part asks it again."""
        try:
            route = choose(self)
        except Unsupported as reason:
            route = GraphRoute(self, str(reason))
        parts = [(m, key, value) for m in self.modules() for key, value in m.items()]
        vars(self).update(_choose=choose, _route=route, _route_parts=parts)

    @property
    def route(self) -> Route:
        if not all(owner.get(key) is value for owner, key, value in self._route_parts):
            self.choose_route(self._choose)
        return self._route

    def logits(self, tokens: mx.array, cache: Any, **options: Any) -> mx.array:
        """Run mlx-lm's graph."""
        return classes.run(self.graph, self._arguments, tokens, cache, **options).astype(mx.float32)

    def fill_caches(self, tokens: mx.array, cache: Sequence[Any]) -> None:
        """Run all of that graph but the head."""
        self._head.skipped = True
        try:
            with contextlib.suppress(HeadReached):
                self.logits(tokens, cache)
        finally:
            self._head.skipped = False

    def __call__(self, inputs: mx.array, cache: Any = None, **options: Any) -> mx.array:
        with mx.stream(self.device):
            longrope.prepare(self, inputs, cache)
            return cast(mx.array, self.route.with_layer_caches(inputs, cache, **options))

    def prefill(self, tokens: Sequence[int], cache: Sequence[Any], effort: float = 1.0) -> None:
        """Add tokens to the cache at their own effort. The head and the meter take no part."""
        with self.dial.turned(effort), mx.stream(self.device):
            longrope.prepare(self, batch := mx.array([tokens]), cache)
            self.route.with_layer_caches(batch, cache, logits=False)
            mx.eval([layer.state for layer in cache])

    def warm_up(self, say: Callable[[str], None]) -> None:
        """Compile the kernels now, so that no figure of speed includes it."""
        with announcing(say):
            for module in self.modules():
                product = module.projection.product if isinstance(module, BucketLinear) else None
                if isinstance(product, CpuMatmul):
                    product.packed.compile()
            self.route.warm_up()
