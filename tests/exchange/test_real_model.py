"""SmolLM2-135M-Instruct, converted and exported, under llama.cpp."""

import math
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from effort import cli
from effort.convert import convert
from effort.io import sources
from tests.exchange import llama_cpp
from tests.exchange.vocabularies import MIXED

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 128


@pytest.mark.slow
def test_perplexity_and_tokens(tmp_path):
    llama_cpp.call("llama-tokenize", "--help")  # a skip comes before the download
    convert(REPOSITORY, tmp_path / "buckets", fp16=True, quiet=True)
    path = tmp_path / "smol.gguf"
    flags = ["--model", str(tmp_path / "buckets"), "--format", "gguf", "--out", str(path)]
    assert cli.main(["export", *flags, "--dtype", "f16"]) == 0

    folder = sources.locate(REPOSITORY)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder.fetch("tokenizer.json")))
    mixed = f"<|im_start|>user\n{MIXED}<|im_end|>"
    assert llama_cpp.tokenize(path, mixed) == tokenizer.encode(mixed).ids

    text = (Path(__file__).parent / "prose.txt").read_text().strip()
    tokens = tokenizer.encode(text).ids
    assert llama_cpp.tokenize(path, text) == tokens
    windows = torch.tensor(tokens[: len(tokens) // CONTEXT * CONTEXT]).reshape(-1, CONTEXT)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder.path, dtype=torch.float32)
    with torch.no_grad():
        logits = model(windows).logits[:, CONTEXT // 2 : -1]
    loss = torch.nn.functional.cross_entropy(logits.mT, windows[:, CONTEXT // 2 + 1 :])
    assert llama_cpp.perplexity(path, text, CONTEXT) == pytest.approx(math.exp(loss), rel=0.02)
