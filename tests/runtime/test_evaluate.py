"""`evaluate`."""

import json
import math
import re
import shutil

import mlx_lm
import pytest
import torch
import transformers

from effort import EffortError
from effort.cli import main
from effort.convert import convert
from effort.io.folders import Folder
from effort.io.progress import Progress
from effort.pipeline import caching
from effort.quality.evaluation import evaluate
from tests import models
from tests.running import refuses, run, succeeds


def test_evaluate(capsys, buckets, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(models.TEXT, encoding="utf-8-sig")
    flags = "evaluate", "--model", buckets, "--reference", buckets, "--text", text
    flags += "--windows", "2", "--window-tokens", "32", "--efforts", "1,0.5"
    result = run(capsys, *flags, "--json", "--plot", tmp_path / "kl.svg")
    assert "ETA" in result.err and "<svg" in (tmp_path / "kl.svg").read_text()
    source, full, half, *peers = json.loads(result.out)["results"]
    assert [peer["bits_read"] for peer in peers] == [8.5, 6.5, 4.5, 3.5]
    assert [peer["kl"] for peer in peers] == sorted(peer["kl"] for peer in peers)
    assert source["kl"] == 0 < full["kl"] < half["kl"] and full["top1"] > half["top1"]
    facts = json.loads(succeeds(capsys, "inspect", buckets, "--json"))
    assert (
        half["bits_read"] < full["bits_read"] == pytest.approx(facts["bits_per_weight"], rel=0.02)
    )

    tokens = transformers.AutoTokenizer.from_pretrained(buckets).encode(models.TEXT)[:64]
    windows = torch.tensor(tokens).view(2, 32)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(buckets, dtype=torch.float32)
    want = math.exp(theirs(windows, labels=windows).loss.item())
    assert source["perplexity"] == pytest.approx(want, rel=1e-3)
    assert "MLX 4-bit" in succeeds(capsys, *flags, "--mlx-bits", "4")


def test_evaluate_refuses_another_model_and_an_empty_text(capsys, buckets, source, tmp_path):
    (tmp_path / "empty.txt").touch()
    flags = "evaluate", "--model", buckets, "--text", tmp_path / "empty.txt", "--reference"
    assert "different models" in refuses(capsys, *flags, source)
    assert "too short" in refuses(capsys, *flags, buckets)


def test_evaluate_counts_the_head_and_what_is_resident(capsys, source, out, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(models.TEXT)
    succeeds(capsys, "convert", "--model", source, "--out", out, "--planes")
    flags = "evaluate", "--model", out, "--reference", source, "--text", text, "--ranks", "2"
    flags += "--windows", "1", "--window-tokens", "16", "--efforts", "1,0.25", "--mlx-bits", "4"
    found = json.loads(succeeds(capsys, *flags, "--json"))
    _, full, quarter, peer = found["results"]
    assert found["head_included"] and peer["head_bits_read"] is peer["tokens_per_second"] is None
    assert full["bits_read"] == full["bits_resident"] == quarter["bits_resident"]
    assert full["bits_read"] - quarter["bits_read"] == pytest.approx(2.3, abs=0.3)
    # The head keeps three ranks, and reads two of the four at an effort of 0.25.
    assert full["head_bits_read"] - quarter["head_bits_read"] == pytest.approx(2, abs=0.1)
    assert 6 < full["head_bits_resident"] < 6.5 and full["tokens_per_second"] > 0
    assert re.search(r"resident +head +tokens/s\n.*dense", succeeds(capsys, *flags))


def test_a_bucket_folder_too_large_for_memory_is_streamed(source, out, monkeypatch):
    convert(source, out, planes=True, quiet=True)
    options = {"windows": 2, "window_tokens": 24, "efforts": [0.5], "mlx_bits": [], "ranks": 3}
    loaded = evaluate(out, source, **options).results[1]
    monkeypatch.setattr("effort.runtime.memory.available", lambda: 0)
    monkeypatch.delattr("effort.runtime.loading.load_buckets")
    streamed = evaluate(out, source, **options).results[1]
    assert loaded.tokens_per_second and streamed.tokens_per_second is None
    assert streamed.kl == pytest.approx(loaded.kl, rel=0.1)  # the rows chosen differ by rounding
    for field in ("bits_read", "bits_resident", "head_bits_read"):
        assert getattr(streamed, field) == pytest.approx(getattr(loaded, field), rel=0.01)


def export_gguf(source, out):
    assert not main(["export", "--model", str(source), "--format", "gguf", "--out", str(out)])


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    """A checkpoint, and an MLX folder and a GGUF file of it."""
    folder = tmp_path_factory.mktemp("others")
    plain = models.save(folder / "plain", "llama", intermediate_size=128)
    models.edit_json(plain / "config.json", rope_theta=50000.0)
    mlx_lm.convert(str(plain), str(folder / "mlx"), quantize=True, q_bits=4)
    export_gguf(plain, folder / "f.gguf")
    return plain, folder / "mlx", folder / "f.gguf"


def test_anyones_files_are_judged_side_by_side_on_the_built_in_text(capsys, others, tmp_path):
    plain, mlx, gguf = others
    flags = "evaluate", "--model", mlx, gguf, "--model", plain, "--reference", plain
    flags += "--windows", 3, "--window-tokens", 48
    found = json.loads(succeeds(capsys, *flags, "--json", "--plot", tmp_path / "kl.svg"))
    reference, of_mlx, of_gguf, same = found["results"]
    assert same["kl"] == reference["kl"] == 0 and of_gguf["kl"] < 1e-4
    assert 0 < of_mlx["kl_error"] < of_mlx["kl"] / 4 and of_mlx["top1"] < 1
    assert (of_mlx["format"], of_mlx["bits_read"], of_mlx["head_bits_read"]) == (
        "MLX 4-bit",
        4.5,
        4.5,
    )
    assert of_mlx["size"] == (mlx / "model.safetensors").stat().st_size
    assert of_gguf["size"] == gguf.stat().st_size
    assert "size on the disk" in (tmp_path / "kl.svg").read_text()
    table = succeeds(capsys, *flags)
    assert f"{of_mlx['kl']:.4f} +- {of_mlx['kl_error']:.4f}" in table and "tokens/s" not in table
    assert "for bucket folders" in refuses(capsys, *flags, "--efforts", "0.5")
    assert "--window-tokens" in refuses(capsys, *flags, "--window-tokens", "257")


def test_the_reference_is_the_one_that_the_files_record(others, tmp_path, monkeypatch):
    plain, mlx, _ = others
    snapshot = shutil.copytree(plain, tmp_path / "models--org--tiny/snapshots" / ("a" * 40))
    convert(snapshot, tmp_path / "buckets", planes=True, quiet=True)
    export_gguf(snapshot, tmp_path / "f.gguf")
    carded = shutil.copytree(mlx, tmp_path / "mlx")
    (carded / "README.md").write_text("---\nbase_model: org/tiny\n---\n")
    asked = []

    def open_repository(name, revision, gguf):
        asked.append((name, revision))
        return Folder(plain)

    monkeypatch.setattr("effort.io.hub.open_repository", open_repository)
    options = {"windows": 1, "window_tokens": 8, "mlx_bits": [], "quiet": True}
    for model in (carded, tmp_path / "f.gguf", tmp_path / "buckets"):
        assert evaluate(model, **options).results[0].model == "org/tiny"
    assert asked == [("org/tiny", None), ("org/tiny", None), ("org/tiny", "a" * 40)]
    (carded / "README.md").write_text("---\nbase_model: org/other\n---\n")
    with pytest.raises(EffortError, match="record org/other and org/tiny"):
        evaluate([carded, tmp_path / "buckets"], **options)
    (carded / "README.md").write_text(f"---\nbase_model: {plain}\n---\n")  # a path is no name
    with pytest.raises(EffortError, match="no source is recorded"):
        evaluate(carded, **options)


def test_a_quantized_source_is_judged_itself_though_it_is_cached(others, tmp_path, monkeypatch):
    plain, mlx, _ = others
    monkeypatch.setenv("EFFORT_HOME", str(tmp_path))
    caching.runnable(str(mlx), None, Progress(quiet=True), backend="cpu")
    options = {"windows": 1, "window_tokens": 8, "efforts": [1], "mlx_bits": []}
    found = evaluate([mlx, mlx.name], plain, **options)
    assert [row.format for row in found.results] == ["unquantized", "MLX 4-bit", "Planes"]
