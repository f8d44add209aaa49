"""Stock mlx-lm, without effort, loads our MLX folders and computes what we decode from them."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import mlx_lm
import numpy as np
import pytest
import torch

from effort import EffortError
from effort.checkpoint import open_checkpoint
from effort.convert import convert
from effort.families.generic import table
from effort.io.arrays import to_float32
from effort.io.sources import locate
from effort.text.tokenizer import load_tokenizer
from effort.writers.card import MOST_BYTES
from tests import mistral_tokenizers, models, tiny
from tests.converting.test_layouts import in_mistrals_layout
from tests.families import defaults, every, published
from tests.writers import mlx_folders
from tests.writers.mlx_folders import TOKENS, errors, logits_of

SAMPLES = Path(__file__).parents[1] / "sources" / "samples"
CHAT = [{"role": "user", "content": "The fox"}]
BOUND = 0.005  # effort's runtime has fp16 in places, which moves a logit by up to 0.003


def by_transformers(folder, family, **changes):
    tiny.build(defaults.config_of(family, **changes)).save_pretrained(folder)
    models.save_tokenizer(folder)
    return folder


def as_published(folder, name):
    published.save(folder, name, TOKENS)
    models.save_tokenizer(folder)
    return folder


def by_mlx_lm(folder, family, **changes):
    return mlx_folders.save_from_mlx_lm(folder, every.config_of(family) | changes)


def sample(folder, name):
    return SAMPLES / name


def in_fp16(folder):
    models.build("qwen2").to(torch.float16).save_pretrained(folder)
    models.save_tokenizer(folder)
    return folder


def in_mistrals_own_files(folder, kind):
    source = mistral_tokenizers.save_model(folder.with_name("hf"), kind)
    mistral_tokenizers.put(in_mistrals_layout(source, folder), kind)
    models.edit_json(folder / "params.json", vocab_size=32768)
    return folder


def quantized_by_mlx_lm(folder):
    plain = models.save(folder.with_name("plain"), "qwen3", intermediate_size=128)
    mlx_lm.convert(str(plain), str(folder), quantize=True, q_bits=8)
    return folder


_ODD = {"intermediate_size": 80, "attention_bias": True, "mlp_bias": True}
_WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
QUICK = {
    "tied, with biases and an odd width": partial(
        models.save, family="llama", tie_word_embeddings=True, **_ODD
    ),
    "experts": partial(models.save, family="mixtral"),
    "some windows": partial(models.save, family="ministral", **_WINDOWS),
    "fp16": in_fp16,
    "fused experts": partial(by_transformers, family="granitemoe", layers=2),
    "a class that cannot tie": partial(by_mlx_lm, family="minicpm", tie_word_embeddings=True),
    "folded multipliers": partial(
        by_transformers, family="falcon_h1", layers=1, key_multiplier=3.0
    ),
    "a language model alone": partial(sample, name="qwen3_5.gguf"),
    "YaRN from GGUF": partial(sample, name="ministral3.gguf"),
}
FITTED = ("tied, with biases and an odd width", "experts")

_OF_TRANSFORMERS = {name: {} for name in defaults.families()} | {
    "gemma3": {"layers": 6},
    "gemma3_text": {"layers": 6},
    "glm": {"partial_rotary_factor": 1.0, "rope_parameters": {"rope_theta": tiny.THETA}},
    "gpt_oss": {"rope_parameters": defaults.YARN | {"rope_theta": tiny.THETA}},
    "minimax_m3_vl": {"rotary_dim": 16},
    "olmo3": {"rope_parameters": None},
    "phimoe": {"rope_parameters": {"rope_theta": tiny.THETA}},
    "recurrent_gemma": {"rope_parameters": None},
}
# What transformers saves of these is no source, so mlx-lm's class makes them.
_NOT_OF_TRANSFORMERS = (
    "bailing_hybrid", "ernie4_5_moe", "glm_moe_dsa", "kimi_k25", "kimi_linear", "lfm2_vl",
    "llama4_text", "mimo_v2_flash", "minimax", "minimax_m3_vl_text", "nanochat", "olmo_hybrid",
)  # fmt: skip
# Three need Metal to run at all, one holds only packed weights, and one is only a wrapper's part.
_NO_SOURCE = ("bitnet", "muse_spark", "muse_spark_text", "prism_hadamard_qwen35", "pixtral")
_CHANGES = {
    "phi3small": {"vocab_size": 100_352},  # its class bans tokens by number
    "mimo_v2_flash": {"sliding_window_size": 64, "sliding_window": 64},
}
WHOLE = {
    name: partial(by_mlx_lm, family=name, **_CHANGES.get(name, {})) for name in table.families()
}
WHOLE |= {
    name: partial(by_transformers, family=name, **changes)
    for name, changes in _OF_TRANSFORMERS.items()
    if name not in _NOT_OF_TRANSFORMERS
}
WHOLE = {name: save for name, save in WHOLE.items() if name not in _NO_SOURCE}
WHOLE |= {path.name: partial(sample, name=path.name) for path in sorted(SAMPLES.glob("*.gguf"))}
WHOLE |= {
    name: partial(as_published, name=name)
    for name in ("google/gemma-3-4b-it", "MiniMaxAI/MiniMax-M3", "Qwen/Qwen2.5-VL-3B-Instruct")
}
WHOLE |= {kind: partial(in_mistrals_own_files, kind=kind) for kind in ("v3", "tekken")}
WHOLE |= {"MLX": quantized_by_mlx_lm}
REFUSED = {
    "gear": "tokenizer refuses this config",
    "minimax_m3_vl_text": "partial_rotary_factor",
    "mixtral.gguf": "q_proj.weight of shape",  # its class takes no head_dim
}


def made(cases, scratch, fitted=()):
    """By name, the filled folder or what stopped it. One process then runs them all."""
    found, fits = {}, []
    for number, (name, save) in enumerate(cases.items()):
        place = scratch / str(number)
        try:
            source = save(place / "source")
            found[name] = mlx_folders.fill(source, place / "mlx")
            if name in fitted:
                size = found[name].container.fixed_bytes + found[name].packed_bytes
                options = {"memory": size + MOST_BYTES, "calibration_tokens": 512, "quiet": True}
                fits += convert(source, place / "fit" / "mlx", format="mlx", **options)
        except Exception as error:
            found[name] = error
    folders = [each.folder for each in found.values() if not isinstance(each, Exception)]
    mlx_folders.run_in_stock_mlx_lm(folders + fits, scratch)
    return found


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    return made(QUICK, tmp_path_factory.mktemp("quick"), FITTED)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return made(WHOLE, tmp_path_factory.mktemp("whole"))


def check(filled, reads_back=True):
    if isinstance(filled, Exception):
        raise filled
    stock, want = mlx_folders.stock_results(filled.folder), logits_of(filled.decoded)
    config = json.loads((filled.folder / "config.json").read_text())
    context = config.get("max_position_embeddings")
    assert errors(stock["logits"][0], want)[:context].max() < BOUND
    assert np.isfinite(stock["native"][..., :320]).all()
    if reads_back:
        # effort decodes packed weights to fp16, an error that some tiny models magnify.
        back, exact = open_checkpoint(locate(filled.folder)), filled.decoded.weights
        assert back.weights.keys() == exact.keys()
        for name, weight in back.weights.items():
            values = to_float32(weight.read())
            np.testing.assert_allclose(values, exact[name].read(), 2**-10, 1e-7, err_msg=name)
        assert errors(logits_of(replace(back, weights=exact)), want)[:context].max() < BOUND

    tokenizer = load_tokenizer(filled.decoded.folder, filled.decoded.config)
    assert stock["text"].tolist() == tokenizer.encode("The quick fox")
    if tokenizer.has_chat_template:
        assert stock["chat"].tolist() == tokenizer.apply_chat_template(CHAT)

    size = sum(path.stat().st_size for path in filled.folder.rglob("*") if path.is_file())
    slack = filled.container.fixed_bytes + filled.packed_bytes - size
    assert 0 <= slack <= 64 + 16 * len(filled.container.units)


@pytest.mark.parametrize("name", QUICK)
def test_each_kind_of_model(quick, name):
    check(quick[name])


@pytest.mark.parametrize("name", FITTED)
def test_a_real_fit(quick, name):
    place = quick[name].folder.parent
    got = mlx_folders.stock_results(place / "fit" / "mlx")["logits"]
    assert errors(got[0], logits_of(open_checkpoint(locate(place / "fit" / "mlx")))).max() < BOUND
    want = models.logits_of(place / "source", TOKENS)
    rounded = mlx_folders.stock_results(place / "mlx")["logits"]  # of the same size
    assert models.kl(want, got) < models.kl(want, rounded)


def test_the_source_gives_the_type_to_compute_in(quick):
    types = {name for name, filled in quick.items() if filled.container.scale_type == "F16"}
    assert types == {"fp16"}


@pytest.mark.slow
@pytest.mark.parametrize("name", WHOLE)
def test_every_family(whole, name):
    if name in REFUSED:
        assert isinstance(whole[name], EffortError) and REFUSED[name] in str(whole[name])
    else:  # Baichuan's dense head is normalised whenever it is read
        check(whole[name], reads_back=name != "baichuan_m1")
