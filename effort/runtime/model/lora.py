"""mlx-lm's LoRA layers, around layers that have no dense weight and no gradient."""

from typing import Any, NoReturn

import mlx.core as mx
from mlx_lm.tuner import lora

from effort.errors import EffortError
from effort.io.arrays import Shape


def refuse_training() -> NoReturn:
    raise EffortError(
        "a bucket model cannot be trained, since its matmuls have no gradient: train an adapter "
        "on the source checkpoint, and load it with adapter_path"
    )


def refuse_gradient(parameter: mx.array) -> None:
    """A gradient through a bucket layer would be a silent zero.

    MLX shows that it is taking one only by refusing to schedule its arrays, and it swaps those in
    for the parameters.
    """
    try:
        mx.async_eval(parameter[0] + 0)
    except ValueError:
        refuse_training()


class _Inference:
    """What the three layers share. They have no dropout, which only training uses."""

    lora_b: mx.array
    _checked = 0

    def __call__(self, *args: Any, **options: Any) -> mx.array:
        if self._checked != id(self.lora_b):
            refuse_gradient(self.lora_b)
            self._checked = id(self.lora_b)
        return super().__call__(*args, **options)  # type: ignore[misc]

    def fuse(self, dequantize: bool = False) -> NoReturn:
        raise EffortError(
            "an adapter cannot be fused into buckets: fuse it into the source checkpoint with "
            "mlx_lm.fuse, and convert that"
        )


class _AdaptedLinear(_Inference, lora.LoRALinear): ...


class _AdaptedExperts(_Inference, lora.LoRASwitchLinear): ...


class _AdaptedEmbedding(_Inference, lora.LoRAEmbedding): ...


def around_linear(layer: Any, shape: Shape, rank: int, scale: float) -> Any:
    """`shape` is `[out, in]`, or `[experts, out, in]`."""
    kind: Any = _AdaptedLinear if len(shape) == 2 else _AdaptedExperts
    adapted = kind(*reversed(shape), r=rank, scale=scale)
    adapted.linear = layer
    return adapted


def around_embedding(layer: Any, shape: Shape, rank: int, scale: float) -> Any:
    adapted: Any = _AdaptedEmbedding(*shape, r=rank, scale=scale)
    adapted.embedding = layer
    return adapted
