"""Where a model runs, and what the device needs while it generates."""

import contextlib
from collections.abc import Iterator
from typing import Any

from mlx_lm.generate import wired_limit


@contextlib.contextmanager
def generating(model: Any) -> Iterator[None]:
    """Around every use of a model: without the wired limit, macOS pages a large one out."""
    with wired_limit(model):
        yield
