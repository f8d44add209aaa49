"""`evaluate`."""

import json
import math
import re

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


def test_evaluate_counts_the_head_and_what_is_resident(capsys, source, out, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(models.TEXT)
    succeeds(capsys, "convert", "--model", source, "--out", out, "--planes")
    flags = "evaluate", "--model", out, "--reference", source, "--text", text, "--ranks", "2"
    flags += "--windows", "1", "--window-tokens", "16", "--efforts", "1,0.25", "--mlx-bits", "4"
    found = json.loads(succeeds(capsys, *flags, "--json"))
    _, full, quarter, peer = found["results"]
    assert found["head_included"] and peer["head_bits_read"] is peer["tokens_per_second"] is None
    assert full["bits_read"] == full["bits_resident"] == quarter["bits_resident"]
    assert full["bits_read"] - quarter["bits_read"] == pytest.approx(2.3, abs=0.3)
    # The head keeps three ranks, and reads two of the four at an effort of 0.25.
    assert full["head_bits_read"] - quarter["head_bits_read"] == pytest.approx(2, abs=0.1)
    assert 6 < full["head_bits_resident"] < 6.5 and full["tokens_per_second"] > 0
    assert re.search(r"resident +head +tokens/s\n.*dense", succeeds(capsys, *flags))
