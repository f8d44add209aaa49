"""What the device needs while a model generates."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from mlx_lm.generate import wired_limit

from effort.errors import EffortError

# MLX's allocator when it is refused a buffer, and Metal when a command buffer's do not fit.
_OUT_OF_MEMORY = re.compile(r"\[(metal::)?malloc\]|Insufficient Memory|OutOfMemory")

# The thread that runs MLX's work on the CPU does not follow into a child.
os.register_at_fork(after_in_child=lambda: mx.set_default_stream(mx.new_stream(mx.cpu)))


@contextlib.contextmanager
def generating(model: Any) -> Iterator[None]:
    """The context for any use of a model or its logits. It keeps MLX on the model's device."""
    with naming_shortage(model), mx.stream(model.device), wired(model):
        yield


@contextlib.contextmanager
def wired(model: Any) -> Iterator[None]:
    """Raise the wired limit, or macOS pages a large model out of the GPU's memory."""
    with contextlib.ExitStack() as stack:
        with mx.stream(model.device):
            stack.enter_context(wired_limit(model))
        yield


@contextlib.contextmanager
def within_working_set(model: Any) -> Iterator[None]:
    """Make MLX wait at the GPU's working set: it holds the scratch of all its queued work."""
    if model.device != mx.gpu:
        yield
        return
    working_set = int(mx.device_info()["max_recommended_working_set_size"])
    before = mx.set_memory_limit(min(working_set, mx.get_memory_limit()))
    try:
        yield
    finally:
        mx.set_memory_limit(before)


@contextlib.contextmanager
def naming_shortage(model: Any) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not _OUT_OF_MEMORY.search(str(error)):
            raise
        mx.clear_cache()
        raise EffortError(
            f"{'the GPU' if model.device == mx.gpu else 'the machine'} ran out of memory: "
            "load less of the model with --ranks, or use a shorter text"
        ) from error
