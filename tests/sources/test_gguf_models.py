"""GGUF files that llama.cpp's own programs wrote give llama.cpp's tokens and predictions."""

import mlx.core as mx
import numpy as np
import pytest

import effort
from effort import cli
from effort.convert import convert
from effort.exchange.export import export
from tests import models
from tests.exchange import llama_cpp, vocabularies
from tests.sources.make_samples import MODELS, PROMPTS, SAMPLES

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.04}
OTHER_KINDS = "Q2_K Q3_K_M Q4_0 Q4_1 Q5_0 Q5_1 Q5_K_M Q6_K IQ3_S IQ4_NL IQ4_XS TQ2_0 BF16"


def predictions(folder, prompts):
    """Each prompt's tokens, and the logits that follow them."""
    model, tokenizer = effort.load(folder)
    tokens = [tokenizer.encode(prompt) for prompt in prompts]
    return tokens, np.array([np.array(model(mx.array([each]))[0, -1]) for each in tokens])


@pytest.mark.parametrize("name", MODELS)
def test_a_file_from_the_converter(name, out):
    convert(SAMPLES / f"{name}.gguf", out, planes=True, quiet=True)
    tokens, logits = predictions(out, PROMPTS)
    want = np.load(SAMPLES / f"{name}.npz")
    assert tokens == [want[f"tokens{n}"].tolist() for n in range(len(PROMPTS))]
    assert models.kl(want["logits"].astype(np.float32), logits) < 0.004


@pytest.fixture(scope="module")
def unquantized(tmp_path_factory):
    """Its rows are as long as the K types' blocks."""
    folder = models.save(tmp_path_factory.mktemp("wide"), "llama", **WIDE, tokenizer=False)
    vocabularies.save_sentencepiece(folder / "tokenizer.model")
    file = folder.with_suffix(".gguf")
    assert cli.main(["export", "--model", str(folder), "--format", "gguf", "--out", str(file)]) == 0
    return file


@pytest.mark.parametrize(
    "kind",
    [
        "Q4_K_M",
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in OTHER_KINDS.split()),
    ],
)
def test_a_file_from_the_quantizer(unquantized, tmp_path, out, kind):
    file = tmp_path / "quantized.gguf"
    llama_cpp.call("llama-quantize", unquantized, file, kind, 1)
    convert(file, out, planes=True, quiet=True)
    tokens, logits = predictions(out, PROMPTS)
    want_tokens, want = zip(*(llama_cpp.last_logits(file, p) for p in PROMPTS), strict=True)
    assert tokens == list(want_tokens)
    want = np.array(want)
    assert models.kl(want, logits) < 0.004 < models.kl(want, logits[::-1].copy())


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("qwen3", "qwen3_5_moe") else pytest.mark.slow)
        for name in MODELS
        if not name.startswith("gemma4")
    ],
)
def test_a_converted_file_exports_as_it_came(name, tmp_path, out):
    convert(SAMPLES / f"{name}.gguf", out, planes=True, quiet=True)
    file = export(out, tmp_path / "again.gguf", format="gguf", dtype="f32", quiet=True).path
    tokens, logits = llama_cpp.last_logits(file, PROMPTS[3])
    want = np.load(SAMPLES / f"{name}.npz")
    assert tokens == want["tokens3"].tolist()
    assert models.kl(want["logits"][3].astype(np.float32), logits) < 0.004
