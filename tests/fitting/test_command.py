"""`convert --bits` and `--memory`: sizes, refusals and resuming."""

import json
import re
import shutil

import mlx.core as mx
import numpy as np
import pytest

import effort
from effort import store
from effort.convert import convert
from effort.io import files
from effort.pipeline import fitting, sizes
from effort.quantize import divergence, text
from effort.runtime import loading, memory
from tests import models
from tests.fitting.conftest import TOKENS, fit, stopped_at
from tests.running import refuses, run, succeeds


def matrix_bits(folder):
    opened = store.open_store(folder)
    size = sum(t.spec.nbytes for slot in opened.formats for t in opened.parts(slot).values())
    return 8 * size / sum(np.prod(slot.shape) for slot in opened.formats)


def loaded_bytes(folder):
    tensors = store.open_store(folder).tensors
    return sum(t.spec.nbytes for name, t in tensors.items() if name != "tok_embeddings.core")


def kl_of(folder, source, **options):
    tokens = np.random.default_rng(0).integers(3, 320, (1, 48))
    model, _ = effort.load(folder, backend="reference", **options)
    return models.kl(models.logits_of(source, tokens), np.array(model(mx.array(tokens))))


def test_a_fit_has_its_size(fitted):
    assert 0.999 * 4.5 < matrix_bits(fitted) <= 4.5


@pytest.mark.parametrize("bits", [2, 8, pytest.param(3.21, marks=pytest.mark.slow)])
def test_the_ends_of_the_range_are_met(saved_mistral, out, bits):
    fit(saved_mistral, out, bits=bits, calibration_tokens=256)
    assert 0.99 * bits < matrix_bits(out) <= bits


def test_memory_is_met_and_never_passed(saved_mistral, out):
    fit(saved_mistral, out, memory="50 kB", calibration_tokens=256)
    assert 49_500 < loaded_bytes(out) <= 50_000


def test_auto_leaves_room_for_the_context(capsys, source, out, monkeypatch):
    def plan(context):
        flags = "--memory", "auto", "--context", context, "--dry-run", "--calibration-tokens", 256
        return "convert", "--model", source, "--out", out, *flags

    models.edit_json(source / "config.json", max_position_embeddings=4096, sliding_window=None)
    config = json.loads((source / "config.json").read_text())
    usable = memory.available() - sizes.memory_here(config, 100) + 45_000
    monkeypatch.setattr(memory, "available", lambda: usable)
    assert "44.8 kB in memory" in succeeds(capsys, *plan(100))
    assert "smallest fit" in refuses(capsys, *plan(600))
    assert not out.exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--bits 1.9", "from 2 to 8"),
        ("--bits nan", "from 2 to 8"),
        ("--memory 9", "at 2 bits, takes 1MB"),
        ("--memory lots", "such as 9GB"),
        ("--bits 4 --memory 1GB", "size once"),
        ("--bits 4 --q8", "--q8 does not go"),
        ("--bits 4 --ranks 0", "--ranks does not go"),
        ("--bits 4 --layers 0", "--layers does not go"),
        ("--bits 4 --context 9", "--memory auto"),
        ("--planes --calibration x", "add --bits"),
        ("--bits 4 --calibration missing.txt", "not a file"),
    ],
)
def test_refusals_come_before_any_work(capsys, saved_mistral, out, flags, cause):
    assert cause in refuses(
        capsys, "convert", "--model", saved_mistral, "--out", out, *flags.split()
    )
    assert not out.exists()


@pytest.mark.parametrize(
    ("text", "size"), [("9GB", 9 * 10**9), (" 1.5 gib", 3 << 29), (".5G", 5 * 10**8), ("12", 12)]
)
def test_sizes_as_people_write_them(text, size):
    assert files.parse_size(text, "--memory") == size


def test_a_stopped_fit_resumes_only_as_it_began(capsys, fitted, saved_mistral, out):
    with stopped_at(2):
        fit(saved_mistral, out, bits=4.5)
    command = "convert", "--model", saved_mistral, "--out", out, "--calibration-tokens"
    assert "fit to 4.5 bits" in refuses(capsys, *command, TOKENS, "--bits", 4)
    assert "another calibration" in refuses(capsys, *command, TOKENS // 2, "--bits", 4.5)
    printed = succeeds(capsys, *command, TOKENS, "--bits", 4.5)
    assert "kept 1 of 3 layers" in printed and "layer 2/3" not in printed
    assert "layer 3/3" in printed and "error" in printed and "ETA" in printed
    assert models.snapshot(out) == models.snapshot(fitted)
    assert "kept 3 of 3" in succeeds(capsys, *command, TOKENS, "--bits", 4.5)


def test_a_finished_fit_is_replaced_only_with_force(fitted, saved_mistral, out):
    shutil.copytree(fitted, out)
    for dry_run in (True, False):
        with pytest.raises(effort.EffortError, match="other settings"):
            fit(saved_mistral, out, bits=3, calibration_tokens=256, dry_run=dry_run)
    fit(saved_mistral, out, bits=3, calibration_tokens=256, force=True)
    assert 2.97 < matrix_bits(out) <= 3


@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight"])
def test_a_weight_that_is_not_finite_is_named(source, out, name):
    models.edit_tensors(source, lambda tensors: tensors[name].view(-1)[5:6].fill_(float("nan")))
    with pytest.raises(effort.EffortError, match=name):
        fit(source, out, bits=4, calibration_tokens=256)


def test_a_model_without_a_tokenizer_is_refused(source, out):
    for path in source.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(effort.EffortError, match="no tokenizer"):
        fit(source, out, bits=4)


@pytest.mark.slow
def test_the_reference_fits_as_well(fitted, saved_mistral, out):
    fit(saved_mistral, out, bits=4.5, backend="reference")
    assert kl_of(out, saved_mistral) == pytest.approx(kl_of(fitted, saved_mistral), rel=0.3)


def test_a_fit_is_not_resumed_from_a_changed_source(source, saved_mistral, out):
    with stopped_at(2):
        fit(source, out, bits=4, calibration_tokens=256)
    before = models.snapshot(out)
    for name in ("lm_head.weight", "model.embed_tokens.weight", "config"):
        shutil.copytree(saved_mistral, source, dirs_exist_ok=True)
        if name == "config":
            models.edit_json(source / "config.json", rms_norm_eps=0.01)
        else:
            models.edit_tensors(source, lambda tensors, name=name: tensors[name][:1].neg_())
        with pytest.raises(effort.EffortError, match="unfinished fit of other weights"):
            fit(source, out, bits=4, calibration_tokens=256)
    assert models.snapshot(out) == before
    fit(source, out, bits=4, calibration_tokens=256, force=True)
    fit(source, out.with_name("unbroken"), bits=4, calibration_tokens=256)
    assert models.snapshot(out) == models.snapshot(out.with_name("unbroken"))


def test_planes_beside_a_fit_say_which_of_them_runs(capsys, fitted, source, out):
    shutil.copytree(fitted, out)
    command = "convert", "--model", source, "--out", out
    assert "also holds Fitted files, and runs those" in run(capsys, *command).err
    models.edit_tensors(source, lambda tensors: tensors["lm_head.weight"][:1].neg_())
    refusal = refuses(capsys, *command, "--force")
    assert "delete buckets-Fitted" in refusal and "--force" not in refusal


def test_the_plan_and_the_result_give_the_size_on_disk(capsys, saved_mistral, out, monkeypatch):
    monkeypatch.setattr(fitting, "poor_kl", lambda bits: 0)
    flags = "--model", saved_mistral, "--out", out, "--calibration-tokens", 256
    done = run(capsys, "convert", *flags, "--bits", 4, "--threads", 1)
    size = sum(path.stat().st_size for path in out.iterdir())
    planned, written = map(float, re.findall(r"([\d.]+) kB on disk", done.out))
    index = next(out.glob("*.index.json")).stat().st_size  # which only a tiny model notices
    assert written == round(size / 1000, 1)
    assert planned == pytest.approx((size - index) / 1000, rel=0.05)
    assert re.search(r"this fit is poor.*The worst matrix is (layers|output)", done.err)


@pytest.mark.parametrize("peak", [3000, 100_000])
def test_a_massive_activation_does_no_harm(tmp_path, peak):
    """One neuron is silent but for full stops, as some of Mistral's and Llama's are."""
    source = models.save(tmp_path / "source", "llama", hidden_size=128, intermediate_size=256)
    tokenizer = loading.load_dense(source)[1]
    stop = tokenizer.encode("It is.")[-1]

    def plant(tensors):
        tensors["model.layers.0.self_attn.o_proj.weight"][0] = 0
        table = tensors["model.embed_tokens.weight"]
        table[:, 0], table[stop, 0] = 0, table[stop].norm()
        for name in ("gate", "up"):
            row = tensors[f"model.layers.0.mlp.{name}_proj.weight"][7].zero_()
            row[0] = peak**0.5 / 8

    models.edit_tensors(source, plant)
    windows = text.held_out(tokenizer, 384, 128)
    assert (windows == stop).sum() > 2
    made = convert(
        source,
        tmp_path / "out",
        format=["buckets", "mlx", "gguf"],
        bits=8,
        calibration_tokens=2048,
        quiet=True,
    )
    verdicts = divergence.judge(
        divergence.open_model(source), list(map(divergence.open_model, made)), windows
    )
    assert max(verdict.kl for verdict in verdicts) < 0.001
