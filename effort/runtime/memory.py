"""Whether a model fits, said before any of it is read, and what it leaves for the caches."""

import os
import resource
import sys
from typing import Any

import mlx.core as mx
import numpy as np

from effort.backends.metal.products import DECODED_BYTES
from effort.errors import EffortError
from effort.families import layout
from effort.families.config import Config, architecture
from effort.formats.registry import most_ranks
from effort.io.arrays import F16
from effort.io.files import size_text
from effort.runtime.engine.prompts import LONGEST_CHUNK
from effort.runtime.model import kvcache
from effort.runtime.model.layers import on_gpu
from effort.store import Store
from effort.store.checks import Checked

HEADROOM = 0.85  # the rest is for activations, the KV cache and the system
CACHED_TOKENS = 4096  # a model fits a GPU if a conversation of this length does
CPU_SCRATCH_BYTES = 256 << 20
# MLX frees nothing of a command buffer until it has run, and sends one off at 50 Mi items.
QUEUED_BYTES = 4 * 50 << 20
PROMPT_CACHE_SHARE = 1 / 8  # of the memory, at most, unless the user sets a size


def stays_on_disk(store: Store, slot: layout.Slot) -> bool:
    """Whether a table is memory-mapped. A token reads one row of it, and memory is short."""
    if slot.name == layout.EMBEDDINGS:
        wanted = store.head is not None and store.format(store.head).calibrated
    else:
        wanted = slot.name.endswith(layout.PER_LAYER_TABLE)
    return wanted and slot.dtype == F16


def dense_values(store: Store, slot: layout.Slot) -> np.ndarray:
    tensor = store.tensors[slot.name]
    if not stays_on_disk(store, slot):
        return tensor.read()
    if isinstance(tensor, Checked):
        tensor.check()
    return np.memmap(tensor.path, tensor.spec.dtype, "r", tensor.offset, tensor.spec.shape)


def needed(store: Store, ranks: int | None) -> int:
    """The bytes of the loaded weights."""
    return sum(
        tensor.spec.nbytes
        for slot in store.slots
        if not stays_on_disk(store, slot)
        for tensor in (
            store.parts(slot, ranks).values() if slot.bucketed else [store.tensors[slot.name]]
        )
    )


def available() -> int:
    if on_gpu():
        return int(mx.device_info()["max_recommended_working_set_size"])
    return int(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * HEADROOM)


def cache_size(config: Config) -> kvcache.CacheSize:
    """The size of the caches that a model will make on this machine's device."""
    in_fp16 = on_gpu() and kvcache.may_narrow(config)
    return kvcache.CacheSize(config, range(config["num_hidden_layers"]) if in_fp16 else ())


def gpu_scratch(config: Config) -> int:
    """The scratch memory of a prefill chunk at its widest step, and what MLX has queued.

    MLX would queue ten times that, but `device.within_working_set` makes it wait when it must.
    """
    picks = architecture(config).experts_per_token
    widest = max(
        slot.shape[0] * (picks if ".experts." in slot.name else 1)
        for slot in layout.matrices(config)
    )
    values = max(
        4 * widest + 4 * picks * config["hidden_size"],  # gate and up, apart and joined
        2 * (config.get("num_attention_heads") or 1) * _conversation(config),  # unfused attention
        3 * config["vocab_size"] // 2,  # the head's, for a scored chunk, which is half as long
    )
    growth = cache_size(config).bytes_at(LONGEST_CHUNK)  # a cache grows by a chunk at a time
    return LONGEST_CHUNK * 4 * values + growth + DECODED_BYTES + QUEUED_BYTES


def _conversation(config: Config) -> int:
    return min(config.get("max_position_embeddings") or CACHED_TOKENS, CACHED_TOKENS)


def room_for_weights(config: Config, context: int) -> int:
    """What this machine can hold of the model's weights, beside a context of so many tokens."""
    scratch = gpu_scratch(config) if on_gpu() else CPU_SCRATCH_BYTES
    return available() - cache_size(config).bytes_at(context) - scratch


def share_out(model: Any, for_prompts: int | None, for_replies: int | None) -> tuple[int, int]:
    """The bytes for a server's prompt cache and for the KV caches of its replies.

    None takes what the loaded model leaves, and one conversation comes before any cached prompt. On
    a GPU, sizes that do not fit are refused.
    """
    with mx.stream(model.device):
        gpu, usable = on_gpu(), available()
    left = max(usable - (mx.get_active_memory() + gpu_scratch(model.config) if gpu else peak()), 0)
    one_reply = min(model.route.cache_bytes(_conversation(model.config)), left)
    replies = one_reply if for_replies is None else for_replies
    if for_prompts is None:
        for_prompts = max(min(int(usable * PROMPT_CACHE_SHARE), left - replies), 0)
    if gpu and for_prompts + replies > left:
        raise EffortError(
            f"the model leaves {size_text(left)} of GPU memory, and the prompt cache "
            f"({size_text(for_prompts)}) and the replies' KV caches ({size_text(replies)}) need "
            "more: lower --prompt-cache-bytes or --kv-cache-bytes"
        )
    return for_prompts, max(left - for_prompts, 0) if for_replies is None else for_replies


def shortage(store: Store, ranks: int | None) -> str | None:
    """Why the model does not fit, which `--ranks` would, and what that costs. None if it fits."""
    # A GPU's working set has no headroom taken off, so what else a run needs is counted.
    config, have = store.config, available()
    beside = have - room_for_weights(config, _conversation(config)) if on_gpu() else 0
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
    """The peak memory of this process. A Mac's resident size can leave out the GPU's."""
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return max(resident * (1 if sys.platform == "darwin" else 1024), mx.get_peak_memory())
