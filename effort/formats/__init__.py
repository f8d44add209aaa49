"""The formats: each owns its name, version, tensors, ranks and checks."""

from effort.formats.base import MAX_INPUTS, MAX_WEIGHTS, Described, Format
from effort.formats.fitted import Fitted
from effort.formats.fp16 import FP16
from effort.formats.matrix import Matrix
from effort.formats.ordered import MAX_OUTPUTS, MAX_PROBES, Ordered, probe_coordinates
from effort.formats.planes import Planes, Rotated
from effort.formats.q8 import Q8
from effort.formats.registry import ByFormat, register

__all__ = [
    "FP16", "MAX_INPUTS", "MAX_OUTPUTS", "MAX_PROBES", "MAX_WEIGHTS", "Q8", "ByFormat", "Described",
    "Fitted", "Format", "Matrix", "Ordered", "Planes", "Rotated", "probe_coordinates", "register",
]  # fmt: skip
