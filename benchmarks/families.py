"""Try every text family that both transformers and mlx-lm know, as a tiny random model.

    python benchmarks/families.py [--vary] [FAMILY ...]

Each must match transformers, at once and a token at a time, or be refused with its cause. The
exit status is 1 if one is silently wrong. It needs the `dev` extra, and prints a Markdown table.
"""

import argparse
import re
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx
import numpy as np
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parent.parent))

from effort import EffortError, store
from effort.checkpoint import open_checkpoint
from effort.convert import convert
from effort.families.config import FAMILIES, FULL
from effort.families.generic import table
from effort.io.folders import Folder
from effort.runtime.loading import load_buckets
from effort.runtime.model import dense
from scripts import write_families
from tests import models, tiny

BOUND = 0.004
EXACT = 2e-5  # for the graph alone, where Planes' own error would hide a small fault
TOKENS = np.random.default_rng(0).integers(3, 320, (1, 24))
MOST_PARAMETERS = 200e6

# What makes a family's tiny model whole, where shrinking its defaults is not enough. Some of
# these are keys that mlx-lm needs, and that transformers neither reads nor writes.
_MROPE = {"rope_parameters": {"rope_theta": tiny.THETA, "mrope_section": [2, 3, 3]}}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
_LONG = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [3.0] * 8}
_LONG["original_max_position_embeddings"] = 64
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 8}
_HYBRID = {"layer_types": ["conv", "full_attention"] * 2}
SETTINGS: dict[str, dict] = {
    "bailing_hybrid": {
        "linear_num_heads": 4,
        "num_experts": 8,
        "n_group": 1,
        "group_norm_size": 1,
        "head_dim": 16,
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": tiny.THETA, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 96, "moe_top_k": 2, "hidden_size": 64},
    },
    "deepseek_v2": {"rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "gemma4_unified": {"hidden_size_per_layer_input": 0},
    "gemma4_unified_text": {"hidden_size_per_layer_input": 0},
    "gemma3n_text": {"num_kv_shared_layers": 0, "layers": 5},
    "gpt_neox": {"intermediate_size": 256},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {
        "num_experts_per_tok": 1,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_experts": 1,
    },
    "lfm2": _HYBRID,
    "lfm2_moe": _HYBRID,
    "lfm2_vl": _HYBRID,
    "llama4": {"num_experts_per_tok": 1},
    "llama4_text": {"num_experts_per_tok": 1},
    "longcat_flash": {"zero_expert_num": 2, "expert_ffn_hidden_size": 96, "qk_head_dim": 32}
    | {"zero_expert_type": "identity", "mla_scale_q_lora": True, "mla_scale_kv_lora": True},
    "mamba2": {"num_heads": 8, "n_groups": 1, "intermediate_size": 128},
    "mistral4": {"head_dim": 32},
    "phimoe": {"attention_bias": True, "lm_head_bias": True}
    | {"rope_parameters": _LONG | {"short_mscale": 1.4, "long_mscale": 1.4}},
    "qwen2_5_vl": _MROPE,
    "qwen2_vl": _MROPE,
    "qwen3_vl_moe": {"norm_topk_prob": True, "moe_intermediate_size": 80},
    "solar_open": {"first_k_dense_replace": 0, "intermediate_size": 96},
    "minicpm3": {"rope_parameters": _LONG},
    "exaone_moe": {"is_moe_layer": [False, True, True, True]},
    "recurrent_gemma": {"num_key_value_heads": 1, "lru_width": 64},
}


def families() -> list[str]:
    from transformers.models.auto import modeling_auto as auto

    text = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return sorted(kind for kind in text if kind in FAMILIES or kind in table.families())


def divergences(want: np.ndarray, model) -> list[float]:
    """At each token: of the whole prompt at once, then of its second half through the cache."""
    cache, half = model.make_cache(), TOKENS.shape[1] // 2
    model.prefill(TOKENS[0, :half].tolist(), cache)
    steps = [model(mx.array([[token]]), cache=cache) for token in TOKENS[0, half:].tolist()]
    got = np.array(mx.concatenate([model(mx.array(TOKENS)), *steps], axis=1))
    return list(map(models.kl, [*want[0], *want[0, half:]], got[0]))


def attempt(family: str, changes: dict, planes: bool) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            config = tiny.config_of(family, **SETTINGS.get(family, {}) | changes)
            with torch.device("meta"):  # a size that was not shrunk must not fill the memory
                if planes and (size := tiny.build(config).num_parameters()) > MOST_PARAMETERS:
                    return "not built", f"{size} parameters"
            tiny.build(config).save_pretrained(folder)
            want = tiny.logits_of(folder, TOKENS)
            assert np.isfinite(want).all(), "its logits are not finite"
        except Exception as error:
            return "not built", f"{type(error).__name__}: {' '.join(str(error).split()):.160}"
        try:
            return judge(folder, want, planes)
        except EffortError as error:
            return "refused", str(error).replace(f"{folder}/config.json: ", "")
        except Exception as error:
            return "WRONG", f"{error!r:.300}"


def judge(folder: Path, want: np.ndarray, planes: bool) -> tuple[str, str]:
    exact = np.mean(divergences(want, dense.unchanged(open_checkpoint(Folder(folder)))))
    if not exact < EXACT:
        return "WRONG", f"{exact:.1e} unconverted"
    if not planes:
        return "matches", ""
    models.save_tokenizer(folder)
    index = convert(folder, folder / "out", planes=True, quiet=True)[0]
    found = divergences(want, load_buckets(store.open_store(index), None, "auto"))
    # A near tie in a random router moves one token by more than the bound allows them all.
    return "matches" if np.median(found) < BOUND else "WRONG", f"{np.mean(found):.4f}"


def variations(family: str) -> dict:
    """Another value for each number or switch that transformers' model reads."""
    config = tiny.config_of(family, **SETTINGS.get(family, {})).get_text_config()
    read, found = write_families.transformers_source(type(config)).read, {}
    for key, value in config.to_dict().items():
        if key not in read or re.search("bias|drop|init|_loss|output_|cache|kernel|return", key):
            continue
        if isinstance(value, bool):
            found[key] = not value
        elif isinstance(value, float):
            found[key] = 0.05 if "eps" in key else 1.7 * value or 0.3
        elif "_act" in key and isinstance(value, str):
            found[key] = "relu"
        elif value is None and re.search("clip|softcap", key):
            found[key] = 0.5
        elif isinstance(value, int) and re.search("scal|multiplier|factor|n_group|interval", key):
            found[key] = 2 if value != 2 else 1
        elif key == "sliding_window":
            found[key] = None if value else 8
    found["tie_word_embeddings"] = not getattr(config, "tie_word_embeddings", False)
    if "rope_theta" in (rope := getattr(config, "rope_parameters", None) or {}):
        found["rope_parameters"] = rope | _YARN | {"attention_factor": 1.6}
    elif isinstance(rope.get(FULL), dict):
        found["rope_parameters"] = rope | {
            FULL: rope[FULL] | {"rope_type": "linear", "factor": 8.0}
        }
    return found


def outcomes(family: str, changes: dict) -> Iterator[tuple[str, str, str]]:
    """For each changed setting. All are tried at once, and apart only to find whom to blame."""
    if not changes:
        return
    verdict, detail = attempt(family, changes, planes=False)
    keys = list(changes)
    if verdict == "matches" or len(keys) == 1:
        yield from ((key, verdict, detail) for key in keys)
    elif verdict == "refused" and (named := detail.split()[0]) in keys:
        yield named, verdict, detail
        yield from outcomes(family, {key: changes[key] for key in keys if key != named})
    else:
        for half in (keys[::2], keys[1::2]):
            yield from outcomes(family, {key: changes[key] for key in half})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("family", nargs="*", help="default: all")
    parser.add_argument("--vary", action="store_true", help="also change each setting in turn")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print("| Family | Result | KL in Planes, or the cause |\n|---|---|---|")
    counts, varied = Counter(), Counter()
    for family in args.family or families():
        verdict, detail = attempt(family, {}, planes=True)
        counts[verdict] += 1
        print(f"| `{family}` | {verdict} | {detail} |", flush=True)
        if args.vary and verdict == "matches":
            for key, outcome, detail in outcomes(family, variations(family)):
                varied[outcome] += 1
                if outcome in ("WRONG", "refused"):
                    print(f"| `{family}`, another `{key}` | {outcome} | {detail} |", flush=True)
    print(f"\nfamilies: {dict(counts)}\nchanged settings: {dict(varied)}")
    return bool(counts["WRONG"] or varied["WRONG"])


if __name__ == "__main__":
    sys.exit(main())
