"""On real weights a fit beats plain rounding by far, and needs both feedback and allocation to."""

from pathlib import Path

import mlx_lm
import numpy as np
import pytest

from effort.convert import convert
from effort.io.hub import UnreachableError
from effort.pipeline import fitting
from effort.quantize import divergence
from effort.quantize.codebooks import Codebook
from effort.quantize.codebooks.buckets import Buckets
from effort.text.tokenizer import load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parents[1] / "exchange" / "prose.txt"
# Of the KL of `mlx_lm convert -q`. Buckets gain most by allocation, and MLX's groups by feedback.
# Measured: 0.135 and 0.32. Without allocation the first is 0.43; without feedback the second 0.41.
MOST = {"buckets": 0.25, "mlx": 0.365}


@pytest.fixture(scope="module")
def passes(tmp_path_factory):
    """It fits the model to the size of plain 4-bit rounding, and says if that is beaten enough."""
    folder = tmp_path_factory.mktemp("headline")
    try:
        source = divergence.open_model(MODEL)
    except UnreachableError as error:
        pytest.skip(str(error))
    tokens = load_tokenizer(source.folder, source.config).encode(TEXT.read_text())
    judge = divergence.Judge(source, np.reshape(tokens[:512], (2, -1)), folder)
    mlx_lm.convert(str(source.folder.path), str(folder / "plain"), quantize=True)
    plain = judge.verdict(divergence.open_model(folder / "plain")).kl

    def measure(out):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(fitting.Fitting, "_judge", lambda *_: None)
            made = convert(
                MODEL, out, format=list(MOST), bits=4.5, calibration_tokens=4096, quiet=True
            )
        ratios = [judge.verdict(divergence.open_model(path)).kl / plain for path in made]
        return all(np.less(ratios, list(MOST.values())))

    return measure


def test_a_fit_has_well_under_the_kl_of_plain_rounding(passes, out):
    assert passes(out)


@pytest.mark.slow
def test_it_would_not_without_feedback(passes, out, monkeypatch):
    whole = Codebook.quantize
    monkeypatch.setattr(
        Codebook, "quantize", lambda *a: whole(*a[:3], a[3]._replace(feedback=None))
    )
    assert not passes(out)


@pytest.mark.slow
def test_it_would_not_without_allocation(passes, out, monkeypatch):
    def even(self, matrix, costs):
        return np.outer(np.full(len(costs), matrix.slot.shape[0]), 4.0 ** -np.arange(9))

    monkeypatch.setattr(Buckets, "losses", even)
    assert not passes(out)
