"""transformers and mlx-lm load the `hf` export."""

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

from effort import reference, store
from effort.exchange import streams
from effort.models import layout
from tests import models
from tests.running import succeeds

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
    said = succeeds(capsys, "export", "--model", folder, "--format", "hf", "--out", out)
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
