"""`generate`, `chat` and `evaluate`."""

import io
import json
import math
import re

import pytest
import torch
import transformers

from tests import models
from tests.running import refuses, run, succeeds


def test_generate_streams_text_and_reports(capsys, buckets):
    flags = (
        "generate",
        "--model",
        buckets,
        "--prompt",
        "The",
        "--max-tokens",
        "9",
        "--effort",
        "0.5",
    )
    result = run(capsys, *flags)
    assert result.out.strip() and "Q8 buckets from" in result.err
    assert re.search(r"9 tokens, [\d.]+ tokens/s; share read: 0\.5\d+; peak memory: \d", result.err)
    one, same, other = (succeeds(capsys, *flags, "--temp", "1", "--seed", s) for s in (1, 1, 2))
    assert one == same != other


@pytest.mark.parametrize(
    ("flag", "value"), [("--effort", "0"), ("--effort", "nan"), ("--ranks", "0"), ("--temp", "-1")]
)
def test_bad_flags(capsys, buckets, flag, value):
    assert flag in refuses(capsys, "generate", "--model", buckets, "--prompt", "x", flag, value)


def test_a_prompt_that_is_empty_or_not_text(capsys, buckets):
    flags = "generate", "--model", buckets, "--ignore-chat-template", "--prompt"
    assert "UTF-8" in refuses(capsys, *flags, "caf\udce9")
    assert "prompt is empty" in run(capsys, *flags, "").err


def test_chat_remembers_resets_and_turns_the_dial(capsys, buckets, monkeypatch):
    lines = ["fox", "dog", "/effort 7", "/reset", "fox", "/effort 0.3", "dog", "/quit", "unread"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    result = run(capsys, "chat", "--model", buckets, "--max-tokens", "6")
    replies = result.out.split(">> ")[1:]
    assert replies[0] == replies[4] and replies[5] == "effort 0.3\n"
    assert re.findall(r"share read: (\d\.\d)", result.err) == ["1.0", "1.0", "1.0", "0.3"]
    assert "at most 1, not 7" in result.err

    whole = f"user: fox\nassistant: {replies[0][:-1]}\nuser: dog\n"
    flags = "--prompt", whole, "--ignore-chat-template", "--max-tokens", "6"
    assert succeeds(capsys, "generate", "--model", buckets, *flags) == replies[1]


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
