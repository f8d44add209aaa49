"""`evaluate`."""

import json
import math

import pytest
import torch
import transformers

from tests import models
from tests.running import refuses, run, succeeds


def test_evaluate(capsys, buckets, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(models.TEXT, encoding="utf-8-sig")
    flags = "evaluate", "--model", buckets, "--reference", buckets, "--text", text
    flags += "--windows", "2", "--window-tokens", "32", "--efforts", "1,0.5"
    result = run(capsys, *flags, "--json", "--plot", tmp_path / "kl.svg")
    assert "ETA" in result.err and "<svg" in (tmp_path / "kl.svg").read_text()
    source, full, half, *peers = json.loads(result.out)["results"]
    assert [peer["bits_read"] for peer in peers] == [8.5, 6.5, 4.5, 3.5]
    assert [peer["kl"] for peer in peers] == sorted(peer["kl"] for peer in peers)
    assert source["kl"] == 0 < full["kl"] < half["kl"] and full["top1"] > half["top1"]
    facts = json.loads(succeeds(capsys, "inspect", buckets, "--json"))
    assert (
        half["bits_read"] < full["bits_read"] == pytest.approx(facts["bits_per_weight"], rel=0.02)
    )

    tokens = transformers.AutoTokenizer.from_pretrained(buckets).encode(models.TEXT)[:64]
    windows = torch.tensor(tokens).view(2, 32)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(buckets, dtype=torch.float32)
    want = math.exp(theirs(windows, labels=windows).loss.item())
    assert source["perplexity"] == pytest.approx(want, rel=1e-3)
    assert "MLX 4-bit" in succeeds(capsys, *flags, "--mlx-bits", "4")


def test_evaluate_refuses_another_model_and_an_empty_text(capsys, buckets, source, tmp_path):
    (tmp_path / "empty.txt").touch()
    flags = "evaluate", "--model", buckets, "--text", tmp_path / "empty.txt", "--reference"
    assert "different models" in refuses(capsys, *flags, source)
    assert "too short" in refuses(capsys, *flags, buckets)
