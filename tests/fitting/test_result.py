"""Every command and option takes a fit, and gives what its decoded matrices would."""

import json

import ml_dtypes  # noqa: F401  (lets safetensors read bf16)
import numpy as np
import pytest
from safetensors.numpy import load_file

import effort
from effort import store
from effort.convert import convert
from effort.quality import analysis
from tests import cases, models
from tests.running import run, succeeds
from tests.runtime.test_mlx_lm import TOKENS, save_adapter

# From the true logits. The CPU rounds a product's inputs to bytes, and the errors of layers add up.
BACKENDS = {"reference": 0.003, "cpu": 0.04}
EXPORT = "export", "--format", "hf", "--dtype", "f16"  # the type that buckets decode to


def logits(folder, **options):
    return np.array(effort.load(folder, **options)[0](TOKENS))


def distance(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.fixture(scope="module")
def whole(fitted):
    return logits(fitted, backend="reference")


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_dial_trades_bits_for_error(fitted, whole, backend):
    model, _ = effort.load(fitted, backend=backend)
    distances = []
    for model.effort in (1.0, 0.85, 0.6):
        distances.append(distance(np.array(model(TOKENS)), whole))
    assert distances[0] < BACKENDS[backend] and distances[0] < distances[1] < distances[2] < 1


@pytest.mark.parametrize("ranks", [None, 2])
def test_an_export_is_the_model_that_runs(capsys, fitted, whole, out, ranks):
    flags = ("--ranks", ranks) if ranks else ()
    succeeds(capsys, *EXPORT, "--model", fitted, "--out", out, *flags)
    exported = models.logits_of(out, np.array(TOKENS))
    for backend, tolerance in BACKENDS.items():
        assert distance(logits(fitted, ranks=ranks, backend=backend), exported) < tolerance
    assert (distance(exported, whole) > 0.05) == bool(ranks)


def test_one_rank_warns(capsys, fitted):
    command = "generate", "--model", fitted, "--prompt", "Hello", "--max-tokens", 2, "--ranks"
    one, two = run(capsys, *command, 1), run(capsys, *command, 2)
    assert one.code == two.code == 0
    assert "poor" in one.err and "poor" not in two.err


def test_an_adapter_moves_a_fit_as_it_moves_its_export(capsys, fitted, out, tmp_path):
    succeeds(capsys, *EXPORT, "--model", fitted, "--out", out)
    before, after = save_adapter(out, tmp_path / "adapter")
    assert distance(before, after) > 0.1
    for backend, tolerance in BACKENDS.items():
        got = logits(fitted, adapter_path=tmp_path / "adapter", backend=backend)
        assert distance(got, after) < tolerance


def test_verify_measures_each_matrix_and_finds_damage(capsys, fitted, saved_mistral, out):
    lines = succeeds(capsys, "verify", fitted, "--model", saved_mistral).splitlines()
    assert lines[0].startswith("Fitted: ok") and len(lines) == 2 + 3 * 7 + 1
    true = load_file(saved_mistral / "model.safetensors")["lm_head.weight"].astype(np.float32)
    error = distance(effort.reference.decode(effort.load_matrix(fitted, "output")), true)
    assert f"{error:10.5f}  output" in lines
    succeeds(capsys, "merge", "--base", fitted, "--out", out)
    shard = sorted(out.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-1] + bytes([shard.read_bytes()[-1] ^ 1]))
    assert shard.name in run(capsys, "verify", out).err


def test_inspect_shows_where_the_bits_went(capsys, fitted, tmp_path):
    plot = tmp_path / "plot.svg"
    facts = json.loads(succeeds(capsys, "inspect", fitted, "--json", "--plot", plot))
    assert facts["format_version"] == 3 and facts["bits_with_head"] == pytest.approx(4.5, abs=0.01)
    assert "where the bits went" in plot.read_text()
    bits = analysis.bits_by_layer(store.open_store(fitted))
    assert bits["output"] == pytest.approx([facts["head"]["bits_per_weight"]] * 3, abs=0.001)
    assert np.ptp(list(bits.values())) > 0.5


def test_evaluate_reads_the_bits_that_the_effort_says(capsys, fitted, saved_mistral, tmp_path):
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 20)
    flags = "--reference", saved_mistral, "--text", tmp_path / "text.txt", "--json"
    flags += "--efforts", "1,0.6", "--mlx-bits", "", "--windows", 1, "--window-tokens", 24
    printed = json.loads(succeeds(capsys, "evaluate", "--model", fitted, *flags))
    found = {r["setting"]: r for r in printed["results"] if r["method"] == "buckets"}
    stored = json.loads(succeeds(capsys, "inspect", fitted, "--json"))["bits_per_weight"]
    assert found[1]["bits_read"] == pytest.approx(stored, rel=0.02)
    assert 0.6 < found[0.6]["bits_read"] / stored < 0.72
    assert 0 < found[1]["kl"] < found[0.6]["kl"]


def test_a_merge_cuts_ranks_and_mixes_formats(capsys, fitted, saved_mistral, out, tmp_path):
    cut, planes, mixed = (tmp_path / name for name in ("cut", "planes", "mixed"))
    succeeds(capsys, "merge", "--base", fitted, "--ranks", 2, "--out", cut)
    want = logits(fitted, ranks=2, backend="reference")
    assert distance(logits(cut, backend="reference"), want) < 1e-5

    convert(saved_mistral, planes, planes=True, quiet=True)
    succeeds(capsys, "merge", "--base", fitted, "--take", "layers.[01].*", planes, "--out", mixed)
    opened = store.open_store(mixed)
    for slot in opened.formats:
        origin = store.open_store(planes if slot.name[:8] in ("layers.0", "layers.1") else fitted)
        cases.assert_same_bytes(opened.matrix(slot).tensors, origin.matrix(slot).tensors)
    succeeds(capsys, "export", "--model", mixed, "--format", "hf", "--dtype", "f16", "--out", out)
    exported = models.logits_of(out, np.array(TOKENS))
    assert distance(logits(mixed, backend="reference"), exported) < BACKENDS["reference"]
