"""KL divergence of any stored weights, decoded and run in fp32, a layer at a time."""

import ctypes
import functools
import re
from collections.abc import Callable
from pathlib import Path

import gguf
import mlx.core as mx
import numpy as np

from effort import store
from effort.checkpoint import Checkpoint
from effort.families import layout
from effort.families.layout import Slot
from effort.io.arrays import F16, to_float32
from effort.quality import evaluation
from effort.quantize.layers import Batch, Stages, by_expert

# A matrix or the embeddings in fp32, as one set of files stores them.
Stored = Callable[[Slot], np.ndarray]

_GGUF_NAMES = {
    "wq": "attn_q", "wk": "attn_k", "wv": "attn_v", "wo": "attn_output",
    "q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_output",
    "w1": "ffn_gate", "w2": "ffn_down", "w3": "ffn_up",
    "gate_proj": "ffn_gate", "down_proj": "ffn_down", "up_proj": "ffn_up", "layer": "ffn_gate_inp",
}  # fmt: skip


def unchanged(source: Checkpoint) -> Stored:
    head = layout.head_source(layout.slots(source.config))

    def stored(slot, rows=None):
        name = head.name if slot.name == layout.HEAD_MATRIX else slot.name
        return to_float32(source.weights[name].read()[:rows])

    return stored


def in_buckets(folder: Path) -> Stored:
    from effort.backends.cpu.decoder import decode

    opened = store.open_store(folder)
    return lambda s: decode(opened.matrix(s)) if s.bucketed else opened.tensors[s.name].read()


class GgufFile:
    """Of an architecture that is laid out as Llama is, decoded by the llama.cpp in `programs`."""

    def __init__(self, path: Path, source: Checkpoint, programs: Path) -> None:
        self._ggml = ctypes.CDLL(next(programs.resolve().glob("libggml-base.*")))
        self._tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        config, self._source = source.config, unchanged(source)
        self._head_size = config.get("head_dim") or (
            config["hidden_size"] // config["num_attention_heads"]
        )

    def _find(self, slot: Slot) -> tuple[str, np.ndarray, int]:
        """The tensor's name, and the slot's own bytes with their type."""
        path, expert = (
            re.sub(r"\.experts\.\d+", "", slot.name),
            re.search(r"experts\.(\d+)", slot.name),
        )
        if slot.name == layout.EMBEDDINGS:
            names = ["token_embd"]
        elif slot.name == layout.HEAD_MATRIX:
            names = ["output", "token_embd"]
        else:
            name = f"blk.{slot.layer}.{_GGUF_NAMES[path.rpartition('.')[2]]}"
            names = [name, f"{name}_exps"]
        tensor = next(filter(None, (self._tensors.get(f"{name}.weight") for name in names)))
        data = tensor.data[int(expert[1])] if "_exps" in tensor.name else tensor.data
        return tensor.name, data, tensor.tensor_type

    def nbytes(self, slot: Slot) -> int:
        return self._find(slot)[1].nbytes

    def __call__(self, slot: Slot) -> np.ndarray:
        name, data, kind = self._find(slot)
        values = self._decoded(np.ascontiguousarray(data), kind, slot.shape)
        if re.search(r"attn_[qk]\.", name):  # GGUF keeps rope's pairs side by side
            values = values.reshape(-1, self._head_size // 2, 2, slot.shape[1]).swapaxes(1, 2)
        values = values.reshape(slot.shape)
        true = self._source(slot, 256)
        assert np.linalg.norm(values[:256] - true) < 0.8 * np.linalg.norm(true), f"{name} is wrong"
        return values

    def _decoded(self, data: np.ndarray, kind, shape) -> np.ndarray:
        if data.dtype != np.uint8:
            return data.astype(np.float32)
        values = np.empty(shape, np.float32)
        decode = getattr(self._ggml, f"dequantize_row_{kind.name.lower().replace('_k', '_K')}")
        decode(data.ctypes, values.ctypes, ctypes.c_int64(values.size))
        return values


def predictions(source: Checkpoint, stored: Stored, windows: np.ndarray):
    """Each window's log-probabilities, of every token but the first."""

    class WithEmbeddings(Stages):
        def dense(self, slot):
            is_table = slot.name == layout.EMBEDDINGS
            return stored(slot).astype(F16) if is_table else super().dense(slot)

    stages, decoded = WithEmbeddings(source, mx.cpu), functools.cache(stored)

    def tap(stack, x, experts):
        return mx.array(by_expert(stack, np.asarray(x), experts, lambda s, x: x @ decoded(s).T))

    step = max(1024 // windows.shape[1], 1)
    batches = [Batch(windows[n : n + step, :-1]) for n in range(0, len(windows), step)]
    for stage in range(stages.layers):
        for batch in batches:
            stages.advance(stage, batch, tap)
        decoded.cache_clear()
    for batch in batches:
        for logits in np.array(stages.run(stages.layers, batch, batch.hidden, tap)):
            logits -= logits.max(axis=1, keepdims=True)
            yield logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


class Truth:
    """The unchanged model's predictions, kept in `folder`."""

    def __init__(self, source: Checkpoint, windows: np.ndarray, folder: Path) -> None:
        self._source, self._windows = source, windows
        self._paths = [folder / f"{number}.npy" for number in range(len(windows))]
        if not (folder / "whole").exists():
            folder.mkdir(exist_ok=True)
            truths = predictions(source, unchanged(source), windows)
            for path, truth in zip(self._paths, truths, strict=True):
                np.save(path, truth)
            (folder / "whole").touch()

    def divergences(self, stored: Stored) -> list[float]:
        """Each window's mean KL."""
        ours = predictions(self._source, stored, self._windows)
        each = zip(self._paths, ours, self._windows, strict=True)
        return [evaluation.compare(np.load(path), *rest)[0] for path, *rest in each]
