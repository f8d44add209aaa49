"""The model of any family, from its config and a source of weights."""

from __future__ import annotations

from effort.families.config import Config, is_generic
from effort.runtime.model.base import Dense, Model, Project
from effort.runtime.model.builtin import BuiltInModel
from effort.runtime.model.layers import Projection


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
        from effort.runtime.model.generic import GenericModel

        return GenericModel(config, dense, project, head)
    return BuiltInModel(config, dense, project, head)
