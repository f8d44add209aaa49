"""The streamed KL divergence, against whole models in their own libraries."""

import json
import math

import mlx.core as mx
import numpy as np
import pytest
import torch

import effort
from effort import EffortError
from effort.quantize import divergence, text
from effort.quantize.divergence import judge, open_model
from effort.runtime.model import dense
from effort.text.tokenizer import load_tokenizer
from tests import models, tiny
from tests.families.defaults import SETTINGS
from tests.fitting.test_families import OTHERS
from tests.sources.test_mlx_and_fp8_models import TOKENS, in_mlx_lm, quantized_by_mlx_lm

WINDOWS = np.random.default_rng(0).integers(3, 320, (3, 41))


@pytest.fixture(autouse=True)
def in_small_pieces(monkeypatch):
    """Several batches, bands of every matrix and chunks of every window."""
    monkeypatch.setattr(divergence, "BATCH_TOKENS", 80)
    monkeypatch.setattr(divergence, "BAND_WEIGHTS", 3000)
    monkeypatch.setattr(divergence, "MOST_LOGITS", 15 * 320)


def test_a_verdict_is_that_of_the_whole_models(saved_mistral, fitted, tmp_path):
    calls, source = [], open_model(saved_mistral)
    candidates = [open_model(fitted), source]
    ours, same = judge(source, candidates, WINDOWS, tmp_path, lambda: calls.append(1))
    assert len(calls) == 3 * 4 and not list(tmp_path.iterdir())
    assert (same.kl, same.kl_error, same.top1) == (0, 0, 1)

    want = models.logits_of(saved_mistral, WINDOWS[:, :-1])
    model = effort.load(fitted, backend="reference")[0]
    got = np.array(model(mx.array(WINDOWS[:, :-1])))
    assert ours.window_kls == pytest.approx(list(map(models.kl, want, got)), rel=2e-3)
    assert ours.kl == pytest.approx(models.kl(want, got), rel=2e-3)
    assert ours.top1 == (want.argmax(2) == got.argmax(2)).mean() < 1
    assert ours.kl_error == pytest.approx(np.std(ours.window_kls, ddof=1) / 3**0.5)  # three runs
    logits, targets = torch.tensor(got).flatten(0, 1), torch.tensor(WINDOWS[:, 1:]).flatten()
    loss = torch.nn.functional.cross_entropy(logits, targets)
    assert ours.perplexity == pytest.approx(math.exp(loss), rel=1e-3)


def test_an_mlx_folder_has_the_small_kl_that_it_has_in_mlx_lm(tmp_path):
    folder = quantized_by_mlx_lm(tmp_path, "qwen3_moe", q_bits=8)
    want = models.kl(in_mlx_lm(tmp_path / "plain")[:, :-1], in_mlx_lm(folder)[:, :-1])
    (verdict,) = judge(open_model(tmp_path / "plain"), [open_model(folder)], TOKENS)
    assert verdict.kl == pytest.approx(want, rel=0.03)


def test_another_vocabulary_is_refused(saved_mistral, tmp_path):
    other = open_model(models.save(tmp_path, vocab_size=384, tokenizer=False))
    with pytest.raises(EffortError, match="vocabulary of 384 tokens"):
        judge(open_model(saved_mistral), [other], WINDOWS)


@pytest.mark.parametrize(
    "family",
    ["gemma3n_text", *(pytest.param(f, marks=pytest.mark.slow) for f in ("gemma4_text", *OTHERS))],
)
def test_the_head_of_any_family_runs_in_chunks(family, tmp_path):
    tiny.build(tiny.config_of(family, **SETTINGS.get(family, {}))).save_pretrained(tmp_path)
    source = open_model(tmp_path)
    logits = np.array(dense.unchanged(source)(mx.array(WINDOWS[:2, :-1]))).reshape(80, -1)
    loss = -divergence.log_softmax(logits)[np.arange(80), WINDOWS[:2, 1:].ravel()].mean()
    verdict = divergence.Judge(source, WINDOWS[:2], tmp_path).verdict()
    assert verdict.perplexity == pytest.approx(math.exp(loss), rel=2e-3)


def test_the_held_out_text_has_prose_code_and_chat_that_no_fit_sees(saved_mistral):
    source = open_model(saved_mistral)
    tokenizer = load_tokenizer(source.folder, source.config)
    prose, code, chat = map(tokenizer.decode, text.held_out(tokenizer, 768, 512).tolist())
    assert "ferry" in prose and "import csv" in code and "\nuser: " in chat
    assert text.held_out(tokenizer, 768, 64).shape == (12, 64)

    def phrases(path):
        words = json.dumps(text.read(path)).split()
        return {tuple(words[n : n + 10]) for n in range(len(words) - 10)}

    assert not phrases(text.HELD_OUT) & phrases(text.SHIPPED)
