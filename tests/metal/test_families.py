"""A generic family on the Metal back end."""

import pytest

import effort
from effort.backends.metal import selftest
from effort.runtime.model import layers
from tests import models, tiny
from tests.runtime.test_families import TOKENS, large_gemma, logits, planes

pytestmark = pytest.mark.metal


def test_gemma_with_activations_past_fp16(tmp_path, monkeypatch):
    monkeypatch.setattr(selftest, "check_kernels", lambda fmt: None)  # test_guard.py runs it
    monkeypatch.setattr(layers, "on_gpu", lambda: True)
    source = large_gemma(tmp_path)
    want, (model, _) = tiny.logits_of(source, TOKENS), effort.load(planes(source), backend="metal")
    cache = model.make_cache()
    assert models.kl(want[:, :39], logits(model, TOKENS[:, :39], cache=cache)) < 0.004
    assert models.kl(want[:, 39:], logits(model, TOKENS[:, 39:], cache=cache)) < 0.004
