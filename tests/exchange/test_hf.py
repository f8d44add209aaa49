"""transformers and mlx-lm load the `hf` export."""

import gguf
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

from effort import reference, store
from effort.convert import convert
from effort.errors import EffortError
from effort.exchange import streams
from effort.exchange.export import export
from effort.families import layout
from effort.io.arrays import BF16, cast
from tests import mistral_tokenizers, models
from tests.running import refuses, succeeds

TOKENS = [list(range(5, 45))]


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model(torch.tensor(TOKENS)).logits.detach().numpy()


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("mistral", {}),
        ("mixtral", {"saving": {"save_original_format": False}}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 32}),
    ],
)
def test_a_checkpoint_comes_through_unchanged(family, changes, tmp_path, capsys):
    source, out = models.save(tmp_path / "source", family, **changes), tmp_path / "hf"
    succeeds(capsys, "export", "--model", source, "--format", "hf", "--dtype", "f32", "--out", out)
    expected = load(source)
    np.testing.assert_array_equal(load(out), expected)
    model, tokenizer = mlx_lm.load(str(out))
    np.testing.assert_allclose(np.array(model(mx.array(TOKENS))), expected, atol=1e-3)
    assert tokenizer.chat_template == (source / "chat_template.jinja").read_text()


@pytest.mark.parametrize("kind", ["FP16", "Q8"])
def test_buckets_are_decoded(kind, made, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(streams, "PIECE_ELEMENTS", 1000)
    folder, out = made / kind.lower(), tmp_path / "hf"
    said = succeeds(
        capsys, "export", "--model", folder, "--format", "hf", "--dtype", "f16", "--out", out
    )
    assert f"its {kind} buckets" in said
    tensors = {n: t for path in out.glob("*.safetensors") for n, t in load_file(path).items()}
    opened = store.open_store(folder)
    for slot in layout.slots(opened.config):
        stored = (
            reference.decode(opened.matrix(slot))
            if slot.bucketed
            else opened.tensors[slot.name].read()
        )
        assert tensors.pop(slot.hf_name).tobytes() == stored.astype(np.float16).tobytes(), slot.name
    assert not tensors
    expected = load(made / "source")
    assert np.linalg.norm(load(out) - expected) < 0.2 * np.linalg.norm(expected)


@pytest.mark.parametrize(("tied", "ranks"), [(False, None), (False, 2), (True, 1)])
def test_planes_are_decoded(tied, ranks, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(streams, "PIECE_ELEMENTS", 3000)  # bands that cut through buckets
    source = models.save(tmp_path / "source", vocab_size=330, tie_word_embeddings=tied)
    (index,) = convert(source, tmp_path / "planes", planes=True, backend="reference", quiet=True)
    flags = ["--format", "hf", "--dtype", "f32", "--out", out := tmp_path / "hf"]
    succeeds(capsys, "export", "--model", index, *flags, *(["--ranks", ranks] if ranks else []))
    tensors = {n: t for path in out.glob("*.safetensors") for n, t in load_file(path).items()}
    opened = store.open_store(index)
    for slot in opened.slots:
        if not slot.bucketed:  # a tied model's head is its dense embeddings again
            assert (tensors.pop(slot.hf_name) == opened.tensors[slot.name].read()).all()
        elif not (tied and slot is opened.head):
            matrix = opened.matrix(slot, ranks)
            assert matrix.ranks == max(ranks or 4, 3 if slot is opened.head else 1)
            np.testing.assert_allclose(tensors.pop(slot.hf_name), reference.decode(matrix), 0, 1e-6)
    assert not tensors
    expected = load(source)
    error = np.linalg.norm(load(out) - expected) / np.linalg.norm(expected)
    assert (error < 0.03) == (ranks is None)


def test_a_fit_says_what_its_export_loses(tmp_path, capsys):
    source = models.save(tmp_path / "source", tie_word_embeddings=True, num_hidden_layers=1)
    convert(source, tmp_path / "fit", bits=4.5, calibration_tokens=1024, quiet=True)
    capsys.readouterr()
    export(tmp_path / "fit", tmp_path / "hf", format="hf", quiet=True)
    warnings = capsys.readouterr().err
    assert "effort convert --format mlx" in warnings and "not the fitted head" in warnings


def test_mistrals_own_tokenizer_goes_along_with_a_template(tmp_path, capsys):
    source, out = mistral_tokenizers.save_model(tmp_path / "source", "v3"), tmp_path / "hf"
    succeeds(capsys, "export", "--model", source, "--format", "hf", "--out", out)
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "a   b"}]
    ids = mlx_lm.load(str(out))[1].apply_chat_template(messages)
    assert ids == mistral_tokenizers.chat_ids("v3", messages)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ([], ["--format", "--force"]),
        (["--format", "gguf", "--ranks", 2], ["--ranks", "--force"]),
        (["--format", "ggml-replit", "--dtype", "q8_0"], ["--dtype", "--force"]),
    ],
)
def test_one_refusal_names_every_flag_to_change(flags, named, made, tmp_path, capsys):
    (out := tmp_path / "model.gguf").write_text("mine")
    error = refuses(capsys, "export", "--model", made / "source", "--out", out, *flags)
    assert all(flag in error for flag in named) and out.read_text() == "mine"


@pytest.mark.parametrize("target", ["hf", "gguf"])
def test_a_family_without_a_mapping_is_named(target, tmp_path, capsys):
    source, out = models.save(tmp_path / "source", "olmo2"), tmp_path / "out"
    convert(source, tmp_path / "planes", planes=True, quiet=True)
    for model in (source, tmp_path / "planes"):
        error = refuses(capsys, "export", "--model", model, "--format", target, "--out", out)
        assert "the model type olmo2" in error and not out.exists()


def test_a_value_past_fp16_names_the_type_that_holds_it(source, capsys):
    models.edit_tensors(source, lambda tensors: tensors["lm_head.weight"][0].fill_(1e6))
    flags = "export", "--model", source, "--format", "hf", "--out", source.with_name("hf")
    assert "add --dtype f32" in refuses(capsys, *flags, "--dtype", "f16")
    succeeds(capsys, *flags, "--dtype", "f32")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_sources_type_is_the_default(dtype, tmp_path):
    model, source = models.build("llama").to(dtype), tmp_path / "source"
    if dtype != torch.float16:  # activations far past fp16's 65504, from weights that are not
        for matrix in model.model.layers[0].mlp.parameters():
            matrix.data *= 100
    model.save_pretrained(source)
    models.save_tokenizer(source)
    result = export(source, tmp_path / "hf", format="hf", quiet=True)
    assert result.size == sum(path.stat().st_size for path in result.path.iterdir())
    want, got = (
        transformers.AutoModelForCausalLM.from_pretrained(p) for p in (source, result.path)
    )
    assert got.dtype == dtype
    assert torch.equal(*(each(torch.tensor(TOKENS)).logits for each in (want, got)))
    file = export(source, tmp_path / "m.gguf", format="gguf", quiet=True)
    assert gguf.GGUFReader(file.path).tensors[0].tensor_type.name == result.dtype.upper()


def test_bf16_is_rounded_as_torch_rounds_it():
    values = np.arange(0x3F800000, 0x3F840000, 0x800, np.uint32).view(np.float32)
    want = torch.from_numpy(values).bfloat16().view(torch.int16).numpy()
    assert cast(values, BF16, "values").tobytes() == want.tobytes()


@pytest.mark.parametrize("wrong", [{"format": "onnx"}, {"dtype": "q4"}, {"ranks": 0}])
def test_python_gets_the_same_refusals(wrong, made, tmp_path):
    with pytest.raises(EffortError, match=f"--{min(wrong)}"):
        export(made / "q8", tmp_path / "out", **{"format": "hf"} | wrong)


def test_a_quantized_source_is_decoded(source, tmp_path, capsys):
    quantized, out = tmp_path / "quantized", tmp_path / "hf"
    models.edit_json(source / "config.json", rope_theta=50000.0)  # where mlx-lm looks for it
    mlx_lm.convert(str(source), str(quantized), quantize=True, q_group_size=32, dtype="float32")
    succeeds(
        capsys, "export", "--model", quantized, "--format", "hf", "--dtype", "f16", "--out", out
    )
    assert "quantization" not in (out / "config.json").read_text()
    expected = np.array(mlx_lm.load(str(quantized))[0](mx.array(TOKENS)))
    assert models.kl(expected, load(out)) < 1e-4 < models.kl(expected, load(source))
