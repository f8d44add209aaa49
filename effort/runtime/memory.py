"""Whether a model fits, said before any of it is read."""

import os
import resource
import sys

import mlx.core as mx

from effort.formats.registry import most_ranks
from effort.io.files import size_text
from effort.runtime.model import kvcache
from effort.runtime.model.layers import on_gpu
from effort.store import Store

HEADROOM = 0.85  # the rest is for activations, the KV cache and the system
CACHED_TOKENS = 4096  # a model fits a GPU if a conversation of this length does
SCRATCH_BYTES = 256 << 20  # a prompt's activations, and a few decoded pieces of a matrix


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


def beside_the_weights(store: Store) -> int:
    """A GPU's working set has no headroom taken off, so what else a run needs is counted."""
    if not on_gpu():
        return 0
    tokens = min(store.config.get("max_position_embeddings") or CACHED_TOKENS, CACHED_TOKENS)
    return tokens * kvcache.bytes_per_token(store.config) + SCRATCH_BYTES


def shortage(store: Store, ranks: int | None) -> str | None:
    """Why the model does not fit, which `--ranks` would, and what that costs. None if it fits."""
    beside, have = beside_the_weights(store), available()
    need = needed(store, ranks) + beside
    if need <= have:
        return None
    fits = (n for n in range(most_ranks(), 0, -1) if needed(store, n) + beside <= have)
    advice = "not even --ranks 1 fits"
    if fitting := next(fits, None):
        costs = {fmt.cost_of_ranks(fitting) for fmt in store.formats.values()}
        advice = "; ".join([f"--ranks {fitting} fits", *sorted(filter(None, costs))])
    kind = "GPU memory, with its KV cache," if on_gpu() else "memory"
    return f"the model needs {size_text(need)} of {kind} and {size_text(have)} is usable: {advice}"


def peak() -> int:
    """Of this process. A Mac's resident size can leave out the GPU's buffers."""
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return max(resident * (1 if sys.platform == "darwin" else 1024), mx.get_peak_memory())
