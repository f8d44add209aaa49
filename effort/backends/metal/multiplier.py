"""`bucket_mul` on the GPU. It only adds launches to MLX's graph, and reads nothing back."""

from collections.abc import Sequence
from typing import Any

from effort.backends import Matmul, Matmuls, one_by_one
from effort.backends.metal import products, shared
from effort.backends.metal.table import MATMULS
from effort.formats import Matrix


class MetalMultiplier:
    """`groups` is how many threadgroups a matmul aims for. With few, each takes many turns."""

    name = "metal"

    def __init__(self, groups: int = products.GROUPS) -> None:
        self.groups = groups

    def place(self, matrices: Sequence[Matrix]) -> Matmul:
        return MATMULS[matrices[0].format].place(matrices, self.groups)

    def together(self, members: Sequence[Any]) -> Matmuls:
        sharing = members[0].form.sharing if shared.can_share(members) else one_by_one
        return sharing(members)
