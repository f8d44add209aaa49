"""GGUF files that llama.cpp's own programs wrote give llama.cpp's tokens and predictions."""

import mlx.core as mx
import numpy as np
import pytest

import effort
from effort.convert import convert
from tests import models
from tests.sources.make_samples import MODELS, PROMPTS, SAMPLES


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
