"""The model of any family, from its config and a source of weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from effort.models.config import Config
from effort.models.layout import Slot
from effort.runtime.layers import Projection
from effort.runtime.model import Model


def build(
    config: Config,
    dense: Callable[[Slot], np.ndarray],
    project: Callable[[Sequence[Slot]], Projection],
    head: Projection | None = None,
) -> Model:
    """`dense` gives a slot's values; `project` a projection from its slots, one per expert.

    `head` is the output head, where it is stored as buckets.
    """
    return Model(config, dense, project, head)
