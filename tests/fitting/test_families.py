"""Every family fits: run a layer at a time it is the same model, and gradients pass through it."""

import mlx.core as mx
import numpy as np
import pytest

import effort
from effort.checkpoint import open_checkpoint
from effort.io import sources
from effort.quantize.arithmetic import PlainArithmetic
from effort.quantize.layers import Batch, Stages, by_expert
from effort.quantize.weights import SourceMatrices
from effort.runtime import loading
from tests import models, tiny
from tests.families.defaults import SETTINGS
from tests.fitting.conftest import fit
from tests.fitting.test_command import matrix_bits

QUICK = ["mixtral", "gemma4_text", "gemma3n_text"]  # the last two share keys between layers
# One of each kind of block, mask, state or mixture that the generic families have.
OTHERS = [
    "afmoe", "apertus", "cohere2", "dbrx", "deepseek_v2", "deepseek_v3", "deepseek_v32", "dots1",
    "exaone4", "falcon_h1", "gemma2", "gemma3_text", "glm4_moe", "glm4_moe_lite",
    "gpt2", "gpt_neox", "gpt_oss", "granitemoe", "granitemoehybrid", "jamba", "lfm2", "lfm2_moe",
    "llama4", "longcat_flash", "mamba", "mamba2", "minimax_m2", "mistral3", "nemotron_h", "olmoe",
    "phi3", "phimoe", "qwen2_moe", "qwen3", "qwen3_5", "qwen3_moe", "qwen3_next",
    "recurrent_gemma", "smollm3", "gptj",
]  # fmt: skip


def in_stages(checkpoint, tokens):
    stages, source = Stages(checkpoint, mx.cpu), SourceMatrices(checkpoint, PlainArithmetic())

    def tap(stack, x, experts):
        return mx.array(by_expert(stack, np.asarray(x), experts, source.forward))

    batch = Batch(tokens)
    for stage in range(stages.layers + 1):
        stages.advance(stage, batch, tap)
    return np.array(batch.hidden)


@pytest.mark.parametrize(
    "family", QUICK + [pytest.param(f, marks=pytest.mark.slow) for f in OTHERS]
)
def test_a_family_runs_in_stages_and_fits(family, tmp_path, out, monkeypatch):
    monkeypatch.setattr("effort.quantize.layers._MAPPED_WEIGHTS", 10_000)  # the embeddings
    source, tokens = tmp_path / "source", np.random.default_rng(0).integers(3, 320, (1, 24))
    tiny.build(tiny.config_of(family, **SETTINGS.get(family, {}))).save_pretrained(source)
    models.save_tokenizer(source)
    want = np.array(loading.load_dense(source)[0](mx.array(tokens)))
    got = in_stages(open_checkpoint(sources.locate(source)), tokens)
    assert np.abs(got - want).max() < 2e-3 * np.abs(want).max()  # the dense head is in fp16

    fit(source, out, bits=7, calibration_tokens=256)
    assert 6.93 < matrix_bits(out) <= 7
    fitted = np.array(loading.load(out, backend="reference")[0](mx.array(tokens)))
    assert np.median(np.abs(fitted - want)) < 0.1 * want.std()


def test_a_fitted_head_stands_alone_where_planes_needs_the_embeddings(tmp_path, out):
    """Columns that shift every logit alike, as GPT-2's do, take no memory beside the fit."""
    source, model = tmp_path / "source", tiny.build(tiny.config_of("gpt2"))
    model.get_input_embeddings().weight.data[:, :2] += 1
    model.transformer.ln_f.bias.data[:2] += 30
    model.save_pretrained(source)
    models.save_tokenizer(source)
    tokens = np.random.default_rng(0).integers(3, 320, (1, 24))
    fit(source, out, bits=6, calibration_tokens=256)
    fitted, head = loading.load(out, backend="reference")[0], effort.load_matrix(out, "output")
    stored = sum(tensor.nbytes for tensor in head.tensors.values())
    assert fitted._head.projection.cost.resident_bytes == stored
    assert head.tensors["depths"][:2].min() > np.median(head.tensors["depths"])
    assert models.kl(models.logits_of(source, tokens), np.array(fitted(mx.array(tokens)))) < 0.05
