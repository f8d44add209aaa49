"""KL divergence of any files over the three texts of docs/quality.md, decoded and run in fp32.

python benchmarks/judging.py --reference SOURCE --work DIR --text FILE --code FILE... --model M...

Each M is a bucket folder, an MLX folder, a GGUF file or a checkpoint. The reference's predictions
are cached in the work folder, so it runs once for any number of commands.
"""

import argparse
import ctypes
import functools
import json
import re
import statistics
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np

from effort.checkpoint import Checkpoint, open_checkpoint
from effort.families import layout
from effort.families.layout import Slot
from effort.io import files, sources
from effort.io.arrays import to_float32
from effort.io.tensorfile import Digest
from effort.quality.subjects import Subject
from effort.quantize import divergence, text
from effort.text.tokenizer import load_tokenizer

TEXTS = ("WikiText", "code", "chat")
CHATS = Path(__file__).with_name("chats.jsonl")  # model-written, and not by the calibration's model

_GGUF_NAMES = {
    "wq": "attn_q", "wk": "attn_k", "wv": "attn_v", "wo": "attn_output",
    "q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_output",
    "w1": "ffn_gate", "w2": "ffn_down", "w3": "ffn_up",
    "gate_proj": "ffn_gate", "down_proj": "ffn_down", "up_proj": "ffn_up", "layer": "ffn_gate_inp",
}  # fmt: skip


class GgufFile:
    """A GGUF file laid out as Llama's is, decoded by the llama.cpp in `programs` and not by effort.

    It serves for architectures that effort does not read. Norms and biases are the source's.
    """

    def __init__(self, path: Path, source: Checkpoint, programs: Path) -> None:
        self._ggml = ctypes.CDLL(next(programs.resolve().glob("libggml-base.*")))
        self._tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        config, self._source = source.config, source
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

    def streamed(self) -> divergence.Streamed:
        (slot,) = (s for s in layout.slots(self._source.config) if s.name == layout.EMBEDDINGS)
        read = functools.partial(self._matrix, slot)
        table = SimpleNamespace(source_name="token_embd", read=read, scan=lambda: [read()])
        checkpoint = replace(self._source, weights=self._source.weights | {slot.name: table})
        return divergence.Streamed(checkpoint, lambda slot, x: x @ self._matrix(slot).T)

    def _matrix(self, slot: Slot) -> np.ndarray:
        name, data, kind = self._find(slot)
        values = self._decoded(np.ascontiguousarray(data), kind, slot.shape)
        if re.search(r"attn_[qk]\.", name):  # GGUF keeps rope's pairs side by side
            values = values.reshape(-1, self._head_size // 2, 2, slot.shape[1]).swapaxes(1, 2)
        values = values.reshape(slot.shape)
        true = to_float32(next(divergence.checkpoint_bands(self._source, slot))[:256])
        assert np.linalg.norm(values[:256] - true) < 0.8 * np.linalg.norm(true), f"{name} is wrong"
        return values

    def _decoded(self, data: np.ndarray, kind, shape) -> np.ndarray:
        if data.dtype != np.uint8:
            return data.astype(np.float32)
        values = np.empty(shape, np.float32)
        decode = getattr(self._ggml, f"dequantize_row_{kind.name.lower().replace('_k', '_K')}")
        decode(data.ctypes, values.ctypes, ctypes.c_int64(values.size))
        return values


Stored = divergence.Model | GgufFile
in_buckets = divergence.open_model


class Truth:
    """The unchanged model's predictions, cached in `folder`."""

    def __init__(self, source: Checkpoint, windows: np.ndarray, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._judge = divergence.Judge(source, windows, folder)

    def verdict(self, stored: Stored) -> divergence.Verdict:
        return self._judge.verdict(stored.streamed() if isinstance(stored, GgufFile) else stored)

    def divergences(self, stored: Stored) -> list[float]:
        """Each window's mean KL."""
        return list(self.verdict(stored).window_kls)


def measuring_windows(tokenizer, args: argparse.Namespace) -> np.ndarray:
    """Of each text in turn: spread evenly over the prose and the code, and each chat's start."""

    def spread(words: str) -> list[list[int]]:
        ids = tokenizer.encode(words, add_special_tokens=False)
        starts = np.linspace(0, len(ids) - args.window, args.windows + 2).astype(int)[1:-1]
        return [ids[start : start + args.window] for start in starts]

    system = [{"role": "system", "content": args.system}] if args.system else []
    chats = [text.encode(system + chat, tokenizer)[: args.window] for chat in text.read(CHATS)]
    prose, code = files.read_text(args.text), "\n".join(map(files.read_text, args.code))
    length = min(map(len, chats))
    return np.array([w[:length] for w in spread(prose) + spread(code) + chats[: args.windows]])


def main() -> None:
    """Print a line of JSON for each model. Its `kl` is the geometric mean over the texts."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", nargs="+", required=True)
    add("--reference", required=True, metavar="SOURCE")
    add("--work", type=Path, required=True, metavar="DIR")
    add("--text", type=Path, required=True, metavar="FILE", help="WikiText-2's validation text")
    add("--code", type=Path, nargs="+", required=True, metavar="FILE")
    add("--windows", type=int, default=4, help="of each text: at most 4")
    add("--window", type=int, default=256, help="tokens in each: at most 512")
    add("--system", help="for the chats, where a template's own would fill their windows")
    add("--llama-cpp", type=Path, metavar="DIR", help="decode GGUF files with the library in DIR")
    args = parser.parse_args()

    source = open_checkpoint(sources.locate(args.reference)).fetched()
    windows = measuring_windows(load_tokenizer(source.folder, source.config), args)
    key = Digest(str(source.folder.path.resolve()).encode() + windows.tobytes()).hexdigest()[:8]
    truth = Truth(source, windows, args.work / f"{source.folder.model_name} {key}")
    for name in args.model:
        if args.llama_cpp and sources.is_gguf(Path(name)):
            model, size = GgufFile(Path(name), source, args.llama_cpp), Path(name).stat().st_size
        else:
            model = divergence.open_model(name)
            size = Subject(name, model).size
        verdict = truth.verdict(model)
        by_text = np.reshape(verdict.window_kls, (len(TEXTS), -1)).mean(axis=1).tolist()
        kl = statistics.geometric_mean(by_text) if min(by_text) > 0 else 0.0
        found = {"model": name, "bytes": size, "kl": kl, **dict(zip(TEXTS, by_text, strict=True))}
        print(json.dumps(found | {"top1": verdict.top1}), flush=True)


if __name__ == "__main__":
    main()
