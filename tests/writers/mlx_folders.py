"""MLX folders filled by MLX's own rounding, and what stock mlx-lm makes of them."""

import copy
import dataclasses
import itertools
import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from effort.checkpoint import open_checkpoint
from effort.checkpoint.lazy import LazyTensor
from effort.checkpoint.weights import Weight
from effort.families import layout
from effort.families.generic import blueprint
from effort.io.arrays import F32, Spec, to_float32
from effort.io.sources import locate
from effort.runtime.model import dense
from effort.writers.mlx_folder import MlxFolder
from effort.writers.mlx_graph import GROUPS
from tests import models

TOKENS = np.random.default_rng(0).integers(3, 256, (1, 20))
_TYPES = {"BF16": mx.bfloat16, "F16": mx.float16}


class Filled(NamedTuple):
    container: MlxFolder
    folder: Path
    packed_bytes: int
    decoded: object  # the source's checkpoint, with the values that the folder should hold


def save_from_mlx_lm(folder, raw):
    """A random checkpoint of mlx-lm's own class for a config, with a head unless it ties."""
    drawn = blueprint.draw(raw, "the config")
    graph, head = drawn.graph, f"{drawn.config['effort']['head']}.weight"
    rng, tensors = np.random.default_rng(0), {}
    for name, array in tree_flatten(graph.parameters()):
        noise = mx.array(rng.normal(0, 0.08, array.shape).astype(np.float32))
        tensors[name] = (noise if array.ndim > 1 else array + noise).astype(mx.bfloat16)
    if drawn.config["tie_word_embeddings"]:
        tensors.pop(head, None)
    folder.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    (folder / "config.json").write_text(json.dumps(raw))
    models.save_tokenizer(folder)
    return folder


def mixed_types(container):
    """Neighbours differ, so that a setting under the wrong module's name shows."""
    types, bits = {}, itertools.cycle((8, 6, 5, 4, 8, 3, 6, 2))
    for number, unit in enumerate(container.units):
        groups = [group for group in GROUPS if unit.slots[0].shape[1] % group == 0]
        types[unit.name] = f"Q{next(bits)}G{groups[number % len(groups)]}"
    return types


def fill(source, folder):
    checkpoint = open_checkpoint(locate(source))
    container, weights = MlxFolder(checkpoint), checkpoint.weights
    types, half = mixed_types(container), _TYPES[container.scale_type]
    container.create(folder, types)
    values = {name: mx.array(to_float32(weight.read())) for name, weight in weights.items()}
    kept = {
        slot.name
        for name, parameter in container._model.parameters.items()
        for slot in parameter.slots
        if container._model.keeps_type(name)
    }
    decoded = {name: v if name in kept else v.astype(half) for name, v in values.items()}
    has_table = any(unit.slots[0].name == layout.EMBEDDINGS for unit in container.units)
    head, size = layout.HEAD if has_table else layout.EMBEDDINGS, 0
    for unit in container.units:
        bits, group = map(int, types[unit.name][1:].split("G"))
        for slot in unit.slots:
            name = head if slot.name == layout.HEAD_MATRIX else slot.name
            matrix = values.get(name, values[layout.EMBEDDINGS]).astype(half)
            codes, scales, biases = mx.quantize(matrix, group, bits)
            packed = {"weight": codes, "scales": scales.view(mx.uint16)}
            packed["biases"] = biases.view(mx.uint16)
            container.put(slot, {part: np.array(array) for part, array in packed.items()})
            size += sum(array.nbytes for array in packed.values())
            wide = scales.astype(mx.float32), biases.astype(mx.float32)
            decoded[name] = mx.dequantize(codes, *wide, group, bits)
    return Filled(container, folder, size, _with_values(checkpoint, decoded))


def _with_values(checkpoint, values):
    def weight(name):
        array = np.array(values[name].astype(mx.float32))
        return Weight(name, LazyTensor(Spec(F32, array.shape), (), lambda: array))

    config = copy.deepcopy(checkpoint.config)
    config["tie_word_embeddings"] &= layout.HEAD not in values  # or the folder has it twice
    return dataclasses.replace(checkpoint, config=config, weights={n: weight(n) for n in values})


def run_in_stock_mlx_lm(folders, scratch):
    np.save(scratch / "tokens.npy", TOKENS)
    script = Path(__file__).with_name("stock_mlx_lm.py")
    subprocess.run([sys.executable, script, scratch / "tokens.npy", *folders], check=True)


def stock_results(folder):
    failure = folder.with_name("stock.txt")
    assert not failure.exists(), failure.read_text()
    return np.load(folder.with_name("stock.npz"))


def logits_of(checkpoint):
    """In effort's runtime, which is kept from rounding a generic family's embeddings to fp16."""
    if "effort" in checkpoint.config:
        config, weights = copy.deepcopy(checkpoint.config), dict(checkpoint.weights)
        shards = config["effort"]["tensors"]
        shards[0] = [entry for entry in shards[0] if entry[0] != layout.HEAD]
        for entry in itertools.chain(*shards):
            entry[1] = entry[1].replace("F16", "F32").removeprefix("B")
        head = weights.setdefault(layout.HEAD, weights[layout.EMBEDDINGS])
        shards[0].append([layout.HEAD, "F16", list(head.tensor.spec.shape)])
        checkpoint = dataclasses.replace(checkpoint, config=config, weights=weights)
    return np.array(dense.unchanged(checkpoint)(mx.array(TOKENS)))[0]


def errors(got, want):
    """At each token, as a share of the logits' spread. Phi-3-small bans tokens past these."""
    got, want = got[:, :320], want[:, :320]
    return np.abs(got - want).max(axis=-1) / want.std()
