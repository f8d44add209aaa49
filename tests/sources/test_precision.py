"""What is said and recorded about a quantized source."""

import json

from tests.running import run, succeeds
from tests.sources.make_samples import SAMPLES

CONVERT = "convert", "--model", SAMPLES / "mistral.gguf", "--out"


def test_the_bound_is_said_once_and_inspect_shows_it(capsys, out):
    result = run(capsys, *CONVERT, out, "--planes", "--ranks", 2)
    assert result.out.count("can be no better") == 1 and not result.err
    facts = json.loads(succeeds(capsys, "inspect", out, "--json"))
    assert facts["source"]["precision"] == {"name": "GGUF Q8_0", "bits": 8.5}
    assert "GGUF Q8_0" in succeeds(capsys, "inspect", out)


def test_more_bits_than_the_source_has_get_a_warning(capsys, out):
    result = run(capsys, *CONVERT, out, "--fp16", "--planes", "--quiet")
    assert result.code == 0 and result.err.count("warning") == 1
    assert "and the source only 8.50" in result.err


def test_nothing_is_said_of_a_full_precision_source(capsys, source, out):
    result = run(capsys, "convert", "--model", source, "--out", out, "--fp16")
    assert "quantized" not in result.out and not result.err
    assert "precision" not in succeeds(capsys, "inspect", out)
