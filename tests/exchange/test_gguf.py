"""llama.cpp runs what transformers runs."""

import json

import gguf
import numpy as np
import pytest
import torch
import transformers

from effort.checkpoint.gguf.architectures import WRITTEN
from effort.convert import convert
from effort.exchange import streams
from effort.families import layout
from effort.families.config import FAMILIES, from_params
from tests import models
from tests.exchange import llama_cpp, vocabularies
from tests.running import refuses, run, succeeds

PROMPT = models.TEXT[:200]


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
GROWING = {"llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 16}
CASES = {
    "mistral, own head size, short vocabulary": ("mistral", {"head_dim": 32, "vocab_size": 352}),
    "llama, biases, tied": (
        "llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "mixtral": ("mixtral", {}),
    "qwen2": ("qwen2", {}),
    "qwen3, own head size, tied": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "linear": ("llama", rope("linear", factor=4.0)),
    "llama3": ("llama", rope("llama3", **LLAMA3)),
    "yarn": ("qwen2", rope("yarn", **YARN)),
    "yarn, attention factor": ("llama", rope("yarn", attention_factor=1.5, **YARN)),
    "yarn, mscale": ("qwen3", rope("yarn", mscale=1.0, mscale_all_dim=1.0, **YARN)),
    "yarn, no trained length": ("llama", rope("yarn", factor=4.0)),
    "yarn, length at the top": (
        "llama", rope("yarn", factor=4.0) | {"original_max_position_embeddings": 16},
    ),
    "ministral": ("ministral", {"layer_types": ["full_attention", "sliding_attention"]}),
    "ministral3": ("ministral3", rope("yarn", **GROWING, factor=16.0, mscale=1, mscale_all_dim=1)),
    "ministral3, no scaling": ("ministral3", rope("default", **GROWING)),
}  # fmt: skip


def export(capsys, model, *flags):
    out = model.with_suffix(".gguf")
    succeeds(capsys, "export", "--model", model, "--format", "gguf", "--out", out, *flags)
    return out


def distance(path, checkpoint):
    """Between llama.cpp's logits and transformers', as a share of their length."""
    tokens, logits = llama_cpp.last_logits(path, PROMPT)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    expected = model(torch.tensor([tokens])).logits[0, -1].detach().numpy()
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)


def test_every_family_that_converts_is_exported():
    assert WRITTEN.keys() >= FAMILIES.keys()


@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_agrees_with_transformers(case, tmp_path, capsys):
    family, changes = CASES[case]
    source = models.save(tmp_path / "source", family, **changes)
    assert distance(export(capsys, source, "--dtype", "f32"), source) < 0.005


def test_converted_mixtral_with_sentencepiece(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(streams, "PIECE_ELEMENTS", 1000)
    source = models.save(tmp_path / "source", "mixtral", tokenizer=False)
    tokenizer = vocabularies.save_sentencepiece(source / "tokenizer.model")
    convert(source, tmp_path / "buckets", fp16=True, backend="reference", quiet=True)
    path = export(capsys, tmp_path / "buckets", "--dtype", "f16")
    assert llama_cpp.tokenize(path, vocabularies.MIXED) == [
        1,
        *tokenizer.encode(vocabularies.MIXED),
    ]
    assert distance(path, source) < 0.05  # the position bits move each weight by up to 1.5%
    flags = "--format", "hf", "--dtype", "f16", "--out", tmp_path / "hf"
    succeeds(capsys, "export", "--model", tmp_path / "buckets", *flags)
    assert distance(path, tmp_path / "hf") < 0.005


def test_planes_run_as_their_source_does(source, capsys):
    convert(source, source.with_name("planes"), planes=True, quiet=True)
    errors = [
        distance(export(capsys, source.with_name("planes"), "--force", *flags), source)
        for flags in ([], ["--ranks", 2])
    ]
    assert errors[0] < 0.03 < errors[1] < 0.5


def test_mistrals_own_layout_already_has_llama_cpps_row_order(tmp_path, capsys):
    params = {"dim": 64, "hidden_dim": 96, "n_layers": 1, "n_heads": 4, "n_kv_heads": 2}
    params["vocab_size"] = 320
    slots = layout.slots(from_params(params, "params.json"))
    tensors = {slot.mistral_name: torch.randn(slot.shape) for slot in slots}
    source = tmp_path / "source"
    models.save_tokenizer(source)
    (source / "params.json").write_text(json.dumps(params))
    torch.save(tensors, source / "consolidated.00.pth")
    reader = gguf.GGUFReader(export(capsys, source, "--dtype", "f32"))
    found = {tensor.name: tensor.data for tensor in reader.tensors}
    for letter in "qk":
        expected = tensors[f"layers.0.attention.w{letter}.weight"]
        np.testing.assert_array_equal(found[f"blk.0.attn_{letter}.weight"], expected)


def test_q8_0_runs_and_norms_stay_f32(source, capsys):
    path = export(capsys, source, "--dtype", "q8_0")
    kinds = {(len(t.shape), t.tensor_type.name) for t in gguf.GGUFReader(path).tensors}
    assert kinds == {(1, "F32"), (2, "Q8_0")}
    assert distance(path, source) < 0.08


def test_rows_that_q8_0_cannot_hold_stay_f16(tmp_path, capsys):
    source = models.save(tmp_path / "source", intermediate_size=80)
    out = tmp_path / "m.gguf"
    result = run(
        capsys, "export", "--model", source, "--format", "gguf", "--dtype", "q8_0", "--out", out
    )
    assert "2 tensors stay f16, such as blk.0.ffn_down.weight" in result.err
    assert distance(out, source) < 0.08


def test_a_sliding_window_bounds_the_context(source, capsys):
    models.edit_json(source / "config.json", sliding_window=128)
    out = source.with_suffix(".gguf")
    result = run(capsys, "export", "--model", source, "--format", "gguf", "--out", out)
    assert "sliding_window" in result.err
    assert gguf.GGUFReader(out).fields["llama.context_length"].contents() == 128


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", rope("dynamic", factor=2.0), "'dynamic' rope"),
        ("qwen2", rope("llama3", **LLAMA3), "'llama3' rope scaling for qwen2"),
        ("llama", rope("yarn", beta_fast=16.0, **YARN), "beta_fast"),
        ("llama", rope("yarn", truncate=False, **YARN), "truncate"),
        ("llama", rope("yarn", factor=0.5), "factor below 1"),
        ("llama", rope("proportional", partial_rotary_factor=0.5), "'proportional' rope"),
        ("llama", rope("longrope", **YARN, short_factor=[1] * 8, long_factor=[2] * 8), "longrope"),
        ("qwen3", {"attention_bias": True}, "q_proj.bias"),
        ("qwen2", {"head_dim": 32}, "head_dim"),
        ("mistral", {"vocab_size": 288}, "embeddings for 288"),
    ],
)
def test_what_cannot_be_expressed_is_named(family, changes, named, tmp_path, capsys):
    source = models.save(tmp_path / "source", family, **changes)
    out = tmp_path / "m.gguf"
    assert named in refuses(capsys, "export", "--model", source, "--format", "gguf", "--out", out)
    assert not out.exists()
