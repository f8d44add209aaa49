"""SmolLM2-135M-Instruct, from the Hub or its cache, converted and run."""

import pytest

from effort import analysis, store
from effort.convert import convert
from effort.hub import UnreachableError
from tests.running import succeeds

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_it_decodes_closely_and_answers(capsys, out):
    try:
        indexes = convert(MODEL, out, fp16=True, q8=True, quiet=True)
    except UnreachableError as error:
        pytest.skip(str(error))
    for path, most in zip(indexes, (0.006, 0.026), strict=True):
        opened = store.open_store(path)
        errors = analysis.decoding_errors(opened, analysis.source_of(opened, MODEL))
        assert len(errors) == 210 and analysis.pooled(errors) <= most
    flags = "--prompt", "What is the capital of France?", "--effort", "0.5", "--max-tokens", "10"
    assert "Paris" in succeeds(capsys, "generate", "--model", out, *flags)
