"""Whether a model fits, said before any of it is read."""

import os
import resource
import sys

import mlx.core as mx

from effort.formats.registry import most_ranks
from effort.io.files import size_text
from effort.runtime.layers import on_gpu
from effort.store import Store

HEADROOM = 0.85  # the rest is for activations, the KV cache and the system


def needed(store: Store, ranks: int | None) -> int:
    return sum(
        tensor.spec.nbytes
        for slot in store.slots
        for tensor in (
            store.parts(slot, ranks).values() if slot.bucketed else [store.tensors[slot.name]]
        )
    )


def available() -> int:
    if on_gpu():
        return int(mx.device_info()["max_recommended_working_set_size"])
    return int(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * HEADROOM)


def shortage(store: Store, ranks: int | None) -> str | None:
    need, have = needed(store, ranks), available()
    if need <= have:
        return None
    fitting = next((n for n in range(most_ranks(), 0, -1) if needed(store, n) <= have), None)
    advice = f"--ranks {fitting} fits" if fitting else "not even --ranks 1 fits"
    return f"the model needs {size_text(need)} of memory and {size_text(have)} is usable: {advice}"


def peak() -> int:
    """Of this process. A Mac's resident size can leave out the GPU's buffers."""
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return max(resident * (1 if sys.platform == "darwin" else 1024), mx.get_peak_memory())
