"""KL divergence of Planes, Q8, MLX's quantization and llama.cpp's, all in one harness.

python benchmarks/quality.py --llama-cpp DIR --work DIR --text FILE [--model SOURCE]

Results gather in the work folder's quality.json, and a run that is stopped carries on from there.
"""

import argparse
import dataclasses
import functools
import json
import math
import re
from unittest import mock

import gguf
import numpy as np
import peers

from effort import store
from effort.checkpoint import open_checkpoint
from effort.convert import convert
from effort.families import layout
from effort.formats import planes
from effort.io import files, sources
from effort.quality import evaluation
from effort.quantize.divergence import Judge
from effort.runtime import loading
from effort.runtime.model import dense
from effort.runtime.model.meter import Meter
from effort.text.tokenizer import load_tokenizer

EFFORTS = (1.0, 0.75, 0.625, 0.5, 0.375, 0.25)

parser = argparse.ArgumentParser(description=__doc__)
peers.add_arguments(parser)
parser.add_argument("--windows", type=int, default=8)
parser.add_argument("--only", nargs="+", default=[".*"], help="patterns for the rows to measure")
args = parser.parse_args()
made = peers.Files(args)
source = open_checkpoint(sources.locate(made.source))


def decoded_once(hold):
    """A dense model that keeps its matrices in fp32: fast, but four bytes per weight."""

    def held(weight):
        matrix, size = hold(weight)
        return functools.cache(lambda: np.asarray(matrix())), size

    return dense.with_matrices(source, held)


def from_gguf(kind):
    """llama.cpp's layers. Its head is left dense, as MLX's is, which flatters both a little."""
    tensors = {t.name: t for t in gguf.GGUFReader(made.gguf(kind)).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, source.config["num_hidden_layers"])
    slots = {slot.hf_name: slot for slot in layout.matrices(source.config)}

    def hold(weight):
        slot = slots[weight.source_name]
        tensor = tensors[names.get_name(slot.hf_name, [".weight"])]
        values = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
        if slot.rope_heads:  # GGUF keeps rope's pairs side by side
            values = values.reshape(slot.rope_heads, -1, 2, slot.shape[1]).swapaxes(1, 2)
        return lambda: values.reshape(slot.shape), int(tensor.n_bytes)

    return decoded_once(hold)


@functools.cache
def opened(kind):
    return store.open_store(made.buckets(kind))


def buckets(kind, effort, ranks=None, backend="auto"):
    model = loading.load_buckets(opened(kind), ranks, backend)
    model.effort = effort
    return model


def without_gains(effort, ranks=None):
    """Every output with the same gain, of one."""

    def level(sums, inputs):
        return np.full(len(sums), np.searchsorted(planes.SCALES, planes.HEADROOM), np.uint8)

    with mock.patch.object(planes, "gain_bytes", level):
        (index,) = convert(made.source, made.folder / "level", planes=True, quiet=True)
    model = loading.load_buckets(store.open_store(index), ranks, "cpu")
    model.effort = effort
    return model


def through_mlx(bits):
    return decoded_once(functools.partial(dense.through_mlx, bits=bits))


row = functools.partial
rows = {"source": row(decoded_once, dense.on_disk), "MLX 4-bit": row(through_mlx, 4)}
rows |= {f"Planes, effort {e:g}": row(buckets, "Planes", e) for e in EFFORTS}
for n, e in ((3, 1.0), (3, 0.5), (2, 1.0), (2, 0.375)):
    rows[f"Planes, {n} ranks, effort {e:g}"] = row(buckets, "Planes", e, n)
rows |= {f"llama.cpp {kind}": row(from_gguf, kind) for kind in (*peers.K_QUANTS, "Q8_0")}
rows |= {f"MLX {bits}-bit": row(through_mlx, bits) for bits in (8, 6, 3)}
rows |= {f"Q8, effort {e:g}": row(buckets, "Q8", e) for e in (1.0, 0.5)}
rows["No gains, effort 0.5"] = row(without_gains, 0.5)
rows["No gains, 2 ranks, effort 1"] = row(without_gains, 1.0, 2)

tokenizer = load_tokenizer(source.folder, source.config)
windows = evaluation.token_windows(tokenizer, files.read_text(args.text), args.windows, 512)
folder = made.folder / f"{args.text.stem}, {args.windows} windows"
folder.mkdir(exist_ok=True)
judge, path = Judge(source, windows, folder), folder / "quality.json"


def gathered():
    return json.loads(path.read_text()) if path.exists() else {}


results = gathered()
print(f"{args.model}, {len(windows)} windows of {args.text.name}")
print(f"{'':34}{'read':>6}{'resident':>9}{'head':>6}{'KL':>9}{'x MLX 4':>9}{'top-1':>7}{'ppl':>8}")
for name, model in rows.items():
    needed = name == "source" or any(re.fullmatch(pattern, name) for pattern in args.only)
    if needed and name not in results:
        loaded, meter = model(), Meter()
        verdict = judge.compare(evaluation.log_probabilities(loaded, w, meter) for w in windows)
        score = dataclasses.asdict(verdict) | {"head_bits_read": None} | evaluation.bits_of(meter)
        del loaded
        results = gathered() | {name: score}  # another run may be measuring other rows
        path.write_bytes(files.json_bytes(results))
    if r := results.get(name):
        ratio = r["kl"] / results.get("MLX 4-bit", {"kl": math.nan})["kl"]
        bits = f"{r['bits_read']:6.2f}{r['bits_resident']:9.2f}{r['head_bits_read'] or 16:6.2f}"
        quality = f"{r['kl']:9.4f}{ratio:9.3f}{r['top1']:7.1%}{r['perplexity']:8.2f}"
        print(f"{name:34}{bits}{quality}", flush=True)
