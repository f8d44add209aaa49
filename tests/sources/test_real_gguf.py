"""SmolLM2-135M-Instruct from a lone Q8_0 file that llama.cpp's quantizer wrote."""

from pathlib import Path

import mlx.core as mx
import numpy as np
import transformers

import effort
from effort.io import sources
from tests import models
from tests.exchange import llama_cpp
from tests.exchange.vocabularies import MIXED
from tests.running import succeeds

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parents[1] / "exchange" / "prose.txt"
CHATS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [
        {"role": "system", "content": " Be brief.\n"},
        {"role": "user", "content": MIXED},
        {"role": "assistant", "content": "<b> 1,024"},
        {"role": "user", "content": "  "},
    ],
]


def test_it_stays_near_the_original_and_spells_chats_alike(capsys, tmp_path):
    whole, file = tmp_path / "f16.gguf", tmp_path / "smol.gguf"
    succeeds(capsys, "export", "--model", MODEL, "--format", "gguf", "--out", whole)
    llama_cpp.call("llama-quantize", whole, file, "Q8_0", 1)
    assert "Paris" in succeeds(capsys, "run", file, CHATS[0][0]["content"], "--max-tokens", 10)
    file.unlink()

    original = sources.locate(MODEL).path
    theirs = transformers.AutoTokenizer.from_pretrained(original)
    model, ours = effort.load("smol")
    for chat in CHATS:
        want = theirs.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        assert ours.apply_chat_template(chat, add_generation_prompt=True) == want
    tokens = [theirs.encode(TEXT.read_text())[:128]]
    want, got = models.logits_of(original, tokens), np.array(model(mx.array(tokens)))
    assert 0 < models.kl(want, got) < 0.01
