"""A model's speed of prefill and decode, beside mlx-lm's 4-bit layers, for `effort doctor`."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.generate import generate_step, wired_limit

from effort.errors import BackendError
from effort.families.config import Config, architecture
from effort.families.generic import classes
from effort.runtime import device
from effort.runtime.engine import Engine, Sampled, Settings
from effort.runtime.model.dense import GROUP_SIZE
from effort.runtime.model.route import Feed

PROMPT_TOKENS, REPLY_TOKENS = 256, 32
RUNS = 3  # the first also compiles
CHECKED_TOKENS = 6
MOST_KL = 0.01  # between two routes over the same weights: less than 4-bit quantization costs
PEER_BITS = 4
DISTINCT_BYTES = 1 << 30  # of the peer's weights: far more than any cache holds


class Rates(NamedTuple):
    """Tokens a second of prefill (`prompt`) and of decode (`reply`)."""

    prompt: float
    reply: float


def _prompt(config: Config) -> list[int]:
    """Random tokens to prefill, and one to decode from. Half of a short context stays free."""
    room = (config["max_position_embeddings"] or 1 << 20) // 2
    size = min(PROMPT_TOKENS + 1, room)
    return np.random.default_rng(0).integers(config["vocab_size"], size=size).tolist()


def _rates(tokens: Callable[[], Iterable[object]], prompt: list[int]) -> Rates:
    """The best of a few runs. A prompt's time runs to the first token."""
    runs = []
    for _ in range(RUNS):
        start = time.perf_counter()
        first, *rest = (time.perf_counter() for _ in tokens())
        runs.append((len(prompt) / (first - start), len(rest) / (rest[-1] - first)))
    return Rates(*map(max, zip(*runs, strict=True)))


def check_route(model: Any) -> float:
    """The KL between the model's route and mlx-lm's graph, at the first decoded token."""
    tokens, route = mx.array([_prompt(model.config)[:CHECKED_TOKENS]]), model.route
    with device.generating(model), model.dial.turned(1.0):
        cache = route.new_cache()
        route.prefill(Feed(tokens[:, :-1], cache), 1.0)
        (logits,) = route.decode([Feed(tokens[:, -1:], cache)], 1.0)
        got = nn.log_softmax(mx.array(logits)[-1])
        expected = nn.log_softmax(model.logits(tokens, None)[0, -1])
        kl = float((mx.exp(expected) * (expected - got)).sum())
    if not kl < MOST_KL:
        raise BackendError(f"the route's answers are not the graph's: the KL is {kl:.3g}")
    return max(kl, 0)


def of_ours(model: Any, effort: float) -> Rates:
    engine, prompt = Engine(model), _prompt(model.config)
    settings = Settings(effort, REPLY_TOKENS + 1)
    return _rates(lambda: (e for e in engine.run(prompt, settings) if type(e) is Sampled), prompt)


def of_peer(config: Config) -> Rates:
    model, prompt = peer(config), _prompt(config)
    with wired_limit(model):
        return _rates(
            lambda: generate_step(mx.array(prompt), model, max_tokens=REPLY_TOKENS + 1), prompt
        )


def peer(config: Config) -> Any:
    """mlx-lm's own model of this shape, as `mlx_lm convert -q` leaves it, with random weights."""
    model = classes.build(architecture(config).arguments, "the model's config")
    model.set_dtype(mx.float16)
    nn.quantize(model, GROUP_SIZE, PEER_BITS, class_predicate=_quantizes)
    _fill(model)
    model.eval()
    return model


def _quantizes(_: str, module: Any) -> bool:
    return hasattr(module, "to_quantized") and module.weight.shape[-1] % GROUP_SIZE == 0


def _fill(model: Any) -> None:
    """Give it random packed weights. Past a limit layers share them, so that it fits in memory."""
    made: dict[tuple[int, ...], deque[dict[str, mx.array]]] = defaultdict(deque)
    total, step, rng = 0, 2.0**-9, np.random.default_rng(0)
    for module in (each for each in model.modules() if "scales" in each):
        earlier, groups = made[module.weight.shape], module.scales.shape
        if total < DISTINCT_BYTES or not earlier:
            total += module.weight.nbytes
            arrays = {
                "weight": mx.array(rng.integers(1 << 32, size=module.weight.shape, dtype="u4")),
                "scales": mx.array(np.full(groups, step, np.float16)),
                "biases": mx.array(np.full(groups, -7.5 * step, np.float16)),
            }
        else:
            arrays = earlier.popleft()
        earlier.append(arrays)
        module.update(arrays)
    mx.eval(model.parameters())
