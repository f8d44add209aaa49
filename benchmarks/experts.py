"""Peak memory of converting random weights of Qwen3-30B-A3B's real shapes, with 128 experts.

python benchmarks/experts.py     (7 GB of disk, all deleted again)
"""

import json
import math
import shutil
from pathlib import Path

import common
import numpy as np
from common import EFFORT, run

from effort import store
from effort.io import tensorfile
from effort.io.arrays import BF16, Shape, Spec

HIDDEN, INNER, HEAD, VOCABULARY = 2048, 768, 128, 151936
CONFIG = {
    "model_type": "qwen3_moe", "hidden_size": HIDDEN, "moe_intermediate_size": INNER,
    "head_dim": HEAD, "vocab_size": VOCABULARY, "num_attention_heads": 32, "norm_topk_prob": True,
    "num_key_value_heads": 4, "num_experts_per_tok": 8, "rope_theta": 1e6,
}  # fmt: skip


def shapes(experts: int, fused: bool) -> dict[str, Shape]:
    """Of one layer, as transformers saves it."""
    found: dict[str, Shape] = {"mlp.gate.weight": (experts, HIDDEN)}
    found |= {f"{norm}_layernorm.weight": (HIDDEN,) for norm in ("input", "post_attention")}
    found |= {f"self_attn.{x}_norm.weight": (HEAD,) for x in "qk"}
    found |= {f"self_attn.{x}_proj.weight": (4 * HEAD, HIDDEN) for x in "kv"}
    found["self_attn.q_proj.weight"] = 32 * HEAD, HIDDEN
    found["self_attn.o_proj.weight"] = HIDDEN, 32 * HEAD
    if fused:
        found["mlp.experts.gate_up_proj"] = experts, 2 * INNER, HIDDEN
        found["mlp.experts.down_proj"] = experts, HIDDEN, INNER
    for expert in range(0 if fused else experts):
        found |= {f"mlp.experts.{expert}.{x}_proj.weight": (INNER, HIDDEN) for x in ("gate", "up")}
        found[f"mlp.experts.{expert}.down_proj.weight"] = HIDDEN, INNER
    return found


def write(folder: Path, layers: int, experts: int, fused: bool) -> Path:
    folder.mkdir()
    settings = CONFIG | {"num_hidden_layers": layers, "num_experts": experts}
    (folder / "config.json").write_text(json.dumps(settings))
    every = dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (VOCABULARY, HIDDEN))
    every["model.norm.weight"] = (HIDDEN,)
    for layer in range(layers):
        every |= {f"model.layers.{layer}.{n}": s for n, s in shapes(experts, fused).items()}
    pool, starts, piece = common.random_bf16((1 << 23,)), np.random.default_rng(0), 1 << 22
    specs = {name: Spec(BF16, shape) for name, shape in every.items()}
    with tensorfile.Writer(folder / "model.safetensors", specs, {}) as writer:
        for name, shape in every.items():
            for left in range(math.prod(shape), 0, -piece):
                writer.append(name, pool[starts.integers(piece) :][: min(left, piece)])
    return folder


print(common.machine())
with common.workspace() as work:
    for layers, experts, fused in (
        (1, 128, False),
        (1, 128, True),
        (1, 16, False),
        (2, 128, False),
    ):
        source, out = write(work / "source", layers, experts, fused), work / "out"
        done = run(*EFFORT, "convert", "--model", source, "--out", out, "--planes")
        common.check_conversion(source, out / store.index_name("Planes"))
        name = f"{layers} x {experts} experts{', fused' * fused}"
        print(f"{name:28}{done.peak / 2**30:6.2f} GiB", flush=True)
        shutil.rmtree(source)
        shutil.rmtree(out)
