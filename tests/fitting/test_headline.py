"""On real weights a fit beats plain rounding by far, and needs both feedback and allocation to."""

from pathlib import Path

import numpy as np
import pytest

from effort.convert import convert
from effort.io.hub import UnreachableError
from effort.pipeline import fitting
from effort.quantize import divergence
from effort.quantize.codebooks.buckets import Buckets
from effort.text.tokenizer import load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parents[1] / "exchange" / "prose.txt"
MOST = 0.5  # of plain rounding's KL


@pytest.fixture(scope="module")
def ratio(tmp_path_factory):
    """It fits the model to the size of two ranks of Planes, and compares the two."""
    folder = tmp_path_factory.mktemp("headline")
    try:
        (plain,) = convert(MODEL, folder / "plain", ranks=2, quiet=True)
    except UnreachableError as error:
        pytest.skip(str(error))
    source, rounded = divergence.open_model(MODEL), divergence.open_model(plain)
    tokens = load_tokenizer(source.folder, source.config).encode(TEXT.read_text())
    judge = divergence.Judge(source, np.reshape(tokens[:512], (2, -1)), folder)
    size = sum(t.spec.nbytes for slot in rounded.formats for t in rounded.parts(slot).values())
    bits = 8 * size / sum(np.prod(slot.shape) for slot in rounded.formats)

    def measure(out):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(fitting, "JUDGED_TOKENS", 48)
            (fit,) = convert(MODEL, out, bits=bits, calibration_tokens=4096, quiet=True)
        found = judge.verdict(divergence.open_model(fit)).kl / judge.verdict(rounded).kl
        print("RATIO", found, bits)
        return found

    return measure


def test_a_fit_has_well_under_the_kl_of_plain_rounding(ratio, out):
    assert ratio(out) < MOST


@pytest.mark.slow
def test_it_would_not_without_feedback(ratio, out, monkeypatch):
    whole = Buckets.quantize
    monkeypatch.setattr(Buckets, "quantize", lambda *a: whole(*a[:3], a[3]._replace(feedback=None)))
    assert ratio(out) > MOST


@pytest.mark.slow
def test_it_would_not_without_allocation(ratio, out, monkeypatch):
    def even(self, matrix, costs):
        return np.outer(np.full(len(costs), matrix.slot.shape[0]), 4.0 ** -np.arange(9))

    monkeypatch.setattr(Buckets, "losses", even)
    assert ratio(out) > MOST
