"""Choosing the neurons, and the `gglp` file that lists them."""

import struct
from collections.abc import Sequence

import numpy as np

from effort.errors import EffortError

MAGIC, VERSION, INT32_TYPE, ALIGNMENT = b"plgg", 1, 18, 32

Activity = Sequence[np.ndarray]  # for each layer, a float64 of each neuron


def _most_active(activity: np.ndarray, count: int) -> np.ndarray:
    """Rising indices. Of equally active neurons, the earlier are taken."""
    return np.sort(np.argsort(-activity, kind="stable")[:count])


def best_counts(activity: Activity, neurons: int) -> list[int]:
    """All neurons are one size, so the most active of the whole model cover the most."""
    layer_of = np.repeat(np.arange(len(activity)), [len(layer) for layer in activity])
    chosen = _most_active(np.concatenate(activity), neurons)
    return np.bincount(layer_of[chosen], minlength=len(activity)).tolist()


def choose(activity: Activity, counts: Sequence[int]) -> list[np.ndarray]:
    if len(counts) != len(activity):
        raise EffortError(f"there are {len(counts)} counts for {len(activity)} layers")
    for number, (layer, count) in enumerate(zip(activity, counts, strict=True)):
        if count > len(layer):
            raise EffortError(f"layer {number} has {len(layer)} neurons, and its count is {count}")
    return list(map(_most_active, activity, counts))


def covered(activity: Activity, chosen: Sequence[np.ndarray]) -> float:
    total = sum(layer.sum() for layer in activity)
    if not 0 < total < np.inf:
        raise EffortError(f"the activity adds up to {total:g}, so it cannot rank the neurons")
    return sum(layer[kept].sum() for layer, kept in zip(activity, chosen, strict=True)) / total


def to_bytes(activity: Activity, chosen: Sequence[np.ndarray]) -> bytes:
    data = bytearray(MAGIC + struct.pack("<2i", VERSION, 2 * len(activity)))
    for layer, kept in zip(activity, chosen, strict=True):
        on_gpu = np.zeros(len(layer), bool)
        on_gpu[kept] = True
        for name, values in ((b"gpu_idx", on_gpu), (b"gpu_bucket", kept)):
            data += struct.pack("<4i", 1, len(name), INT32_TYPE, len(values)) + name
            data += bytes(-len(data) % ALIGNMENT) + values.astype("<i4").tobytes()
    return bytes(data)
