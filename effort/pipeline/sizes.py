"""The sizes that a model can be fitted to, known from its config."""

from __future__ import annotations

import math
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from effort.errors import EffortError
from effort.families import layout
from effort.families.config import Config
from effort.families.layout import Slot
from effort.formats import Planes
from effort.io.arrays import F16, Spec
from effort.io.files import size_text

LEAST_BITS, MOST_BITS = 2, 8
DEFAULT_CONTEXT = 8192  # tokens that `--memory auto` leaves room for
FEWEST_TOKENS, MOST_TOKENS = 16_384, 32_768  # of calibration, unless a count is given

_STORED_SHARE = 0.995  # of the memory: a back end adds a few bytes for each input and output


def check_bits(bits: object) -> None:
    is_number = isinstance(bits, int | float | np.number) and not isinstance(bits, bool)
    if not (is_number and LEAST_BITS <= bits <= MOST_BITS):  # type: ignore[operator]
        raise EffortError(f"--bits is a number from {LEAST_BITS} to {MOST_BITS}, not {bits!r:.40}")


@dataclass(frozen=True)
class Sizes:
    """A size in memory counts every tensor but the embeddings, which are read from the disk."""

    config: Config
    matrices: tuple[Slot, ...]  # with the head
    dense: int  # bytes of the norms, routers and biases
    embeddings: int

    @classmethod
    def of(cls, config: Config) -> Sizes:
        slots = layout.with_head_matrix(layout.slots(config))
        sizes = {s.name: Spec(s.dtype, s.shape).nbytes for s in slots if not s.bucketed}
        tables = (layout.EMBEDDINGS, layout.PER_LAYER_TABLE)
        embeddings = sum(
            sizes.pop(s.name) for s in slots if s.name.endswith(tables) and s.dtype == F16
        )
        return cls(config, tuple(s for s in slots if s.bucketed), sum(sizes.values()), embeddings)

    @property
    def weights(self) -> int:
        return sum(math.prod(slot.shape) for slot in self.matrices)

    def memory_at(self, bits: float) -> int:
        return self.dense + int(bits * self.weights / 8)

    @property
    def smallest(self) -> int:
        return self.memory_at(LEAST_BITS)

    @property
    def planes(self) -> int:
        """Of the plain conversion, with all four ranks."""
        specs = (Planes().specs(*slot.shape).values() for slot in self.matrices)
        return self.dense + sum(spec.nbytes for each in specs for spec in each)

    def budget(self, bits: float | None, memory: int | None, what: str = "--memory") -> int:
        """The bytes of the matrices. More memory than the most bits take is left unused."""
        if memory is None:
            assert bits is not None
            return self.memory_at(bits) - self.dense
        if memory < self.smallest:
            least = -(-self.smallest // 10**6)
            raise EffortError(
                f"{what} is {size_text(max(memory, 0))}, and the smallest fit of this model, "
                f"at {LEAST_BITS} bits, takes {least}MB"
            )
        usable = max(int(memory * _STORED_SHARE), self.smallest)
        return min(usable, self.memory_at(MOST_BITS)) - self.dense

    @property
    def calibration_tokens(self) -> int:
        """Twice the inputs of the widest matrix, and the most where experts share them."""
        wanted = MOST_TOKENS if self.experts > 1 else 2 * max(s.shape[1] for s in self.matrices)
        return min(max(wanted, FEWEST_TOKENS), MOST_TOKENS)

    @property
    def experts(self) -> int:
        stacks = Counter(re.sub(r"\.experts\.\d+", "", slot.name) for slot in self.matrices)
        return max(stacks.values())


def memory_here(config: Config, context: int) -> int:
    """What this machine can hold of the model's weights, beside a context of so many tokens."""
    from effort.runtime import memory

    return memory.room_for_weights(config, context)
