"""The model of any family, from its config and a source of weights."""

from __future__ import annotations

from effort.models.config import Config, is_generic
from effort.runtime.controls import Dense, Project
from effort.runtime.layers import Projection
from effort.runtime.model import Model


def build(
    config: Config,
    dense: Dense,
    project: Project,
    head: Projection | None = None,
) -> Model:
    """`dense` gives a slot's values; `project` a projection from its slots, one per expert.

    `head` is the output head, where it is stored as buckets.
    """
    if is_generic(config):
        from effort.runtime.generic import GenericModel

        return GenericModel(config, dense, project, head)  # type: ignore[return-value]
    return Model(config, dense, project, head)
