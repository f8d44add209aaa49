"""SmolLM2-135M-Instruct, from the Hub or its cache, converted and run."""

import json
from pathlib import Path

import pytest

from effort import store
from effort.convert import convert
from effort.io.hub import UnreachableError
from effort.quality import analysis
from tests.running import succeeds

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parent / "exchange" / "prose.txt"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("real")
    try:
        convert(MODEL, out, fp16=True, q8=True, planes=True, quiet=True)
    except UnreachableError as error:
        pytest.skip(str(error))
    return out


@pytest.mark.parametrize(
    ("kind", "error", "divergences"),
    [
        pytest.param("FP16", 0.006, [0.00083, 0.14], marks=pytest.mark.slow),
        ("Q8", 0.026, [0.0165, 0.174]),
        ("Planes", 0.007, [0.0024, 0.025]),
    ],
)
def test_quality_is_no_worse_than_it_was(capsys, folder, kind, error, divergences):
    """The bounds on KL, at efforts 1 and 0.5, are a tenth above what was measured."""
    index = folder / store.index_name(kind)
    opened = store.open_store(index)
    errors = analysis.decoding_errors(opened, analysis.source_of(opened, MODEL))
    assert len(errors) >= 210 and analysis.pooled(errors) <= error
    flags = "--reference", MODEL, "--text", TEXT, "--efforts", "1,0.5", "--mlx-bits", "", "--json"
    flags += "--windows", "1", "--window-tokens", "256"
    _, *results = json.loads(succeeds(capsys, "evaluate", "--model", index, *flags))["results"]
    for result, most in zip(results, divergences, strict=True):
        assert 0 < result["kl"] <= most


def test_it_answers(capsys, folder):
    flags = "--prompt", "What is the capital of France?", "--effort", "0.5", "--max-tokens", "10"
    assert "Paris" in succeeds(capsys, "generate", "--model", folder, *flags)
