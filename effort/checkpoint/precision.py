"""How finely a quantized source stores its weights."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from effort.checkpoint.quantized.tensor import Quantized
from effort.checkpoint.weights import Weight


class Precision(NamedTuple):
    name: str
    bits: float  # stored for each weight of the layers' matrices, with the scales

    def __str__(self) -> str:
        return f"{self.name}, {self.bits:.2f} bits per weight"


def measure(container: str, matrices: Iterable[Weight]) -> Precision | None:
    """None if no matrix is quantized. The name lists their kinds, the commonest first."""
    kinds: Counter[str] = Counter()
    weights = bits = 0.0
    for matrix in matrices:
        count, source = math.prod(matrix.tensor.spec.shape), matrix.sources[0]
        weights += count
        if isinstance(source, Quantized):
            kinds[source.packing.name] += count
            bits += count * source.bits
        else:
            bits += count * 8 * source.spec.dtype.itemsize
    if not kinds:
        return None
    listed = " and ".join(kind for kind, _ in kinds.most_common())
    return Precision(f"{container} {listed}".strip(), round(bits / weights, 2))
