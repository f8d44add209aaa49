"""What a loaded model of any family offers, besides what mlx-lm expects of one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from effort.families.config import Config
from effort.families.layout import Slot
from effort.formats import selection
from effort.runtime.cpu import host
from effort.runtime.model import longrope
from effort.runtime.model.layers import Dial, Projection

Dense = Callable[[Slot], np.ndarray]  # a slot's values
Project = Callable[[Sequence[Slot]], Projection]  # from its slots, one per expert

_PROMPT_TOKENS = 16  # enough to take the path that prompts take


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

    def logits(self, tokens: mx.array, cache: Any, **options: Any) -> mx.array:
        raise NotImplementedError

    def read(self, tokens: mx.array, cache: Sequence[Any]) -> None:
        """Run all but the head."""
        raise NotImplementedError

    def __call__(self, inputs: mx.array, cache: Any = None, **options: Any) -> mx.array:
        with mx.stream(self.device):
            if self.rope_switch and cache:
                longrope.prepare(inputs, cache, self.rope_switch, self.read)
            return self.logits(inputs, cache, **options)

    def prefill(self, tokens: Sequence[int], cache: Sequence[Any], effort: float = 1.0) -> None:
        """Read tokens into the cache at their own effort. The head and the meter take no part."""
        with self.dial.turned(effort), mx.stream(self.device):
            if self.rope_switch:
                longrope.prepare(mx.array([tokens]), cache, self.rope_switch, self.read)
            self.read(mx.array([tokens]), cache)
            mx.eval([layer.state for layer in cache])

    def warm_up(self, say: Callable[[str], None]) -> None:
        """Compile the kernels now, so that no figure of speed includes it."""
        on_gpu = self.device == mx.gpu
        with contextlib.nullcontext() if on_gpu else host.compiling(self, say):
            # A GPU compiles only what it runs: a prompt, and a reply that chooses its rows.
            for length, effort in [(_PROMPT_TOKENS, 1.0), (1, 0.5)] * on_gpu + [(1, self.effort)]:
                with self.dial.turned(effort):
                    mx.eval(self(mx.zeros((1, length), mx.int32)))
