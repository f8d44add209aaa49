"""The command and its function, on checkpoints that are in order."""

import os
import pty
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.torch import load_file

from effort import __version__, reference
from effort.convert import convert
from effort.formats import FP16, Q8
from effort.pipeline import plan
from tests import cases, models
from tests.converting.helpers import index, python, stored
from tests.running import refuses, succeeds


def test_fp16_is_the_default_and_has_what_the_original_engine_opens(capsys, source, out):
    before = models.snapshot(source)
    lines = succeeds(capsys, "convert", "--model", source, "--out", out).splitlines()
    assert re.match("back end: (cpu|metal)", lines[0])
    assert sum(bool(re.match(r"layer \d/3: .*B in .* s.*ETA", line)) for line in lines) == 3
    assert models.snapshot(source) == before

    names = {"tok_embeddings.core", "output.core", "model.norm"}
    for layer in ("layers.0.", "layers.1.", "layers.2."):
        names |= {f"{layer}attention_norm", f"{layer}ffn_norm"}
        names |= {f"{layer}attention.w{w}.core" for w in "qkvo"}
        matrices = [f"attention.w{w}" for w in "qkvo"]
        matrices += [f"feed_forward.experts.0.w{w}" for w in "123"]
        names |= {
            f"{layer}{m}.{p}" for m in matrices for p in ("buckets", "bucket.stats", "probes")
        }
    tensors, found = stored(out, "FP16"), index(out, "FP16")
    assert set(tensors) == set(found["weight_map"]) == names
    assert {tensor.dtype for tensor in tensors.values()} == {np.dtype("f2")}
    assert found["weight_map"]["output.core"] == "buckets-FP16-00001-of-00003.safetensors"
    assert found["metadata"]["format_version"] == 1
    assert str(source) not in (out / "buckets-FP16.safetensors.index.json").read_text()
    wk = load_file(source / "model.safetensors")["model.layers.1.self_attn.k_proj.weight"]
    assert np.array_equal(tensors["layers.1.attention.wk.core"], wk.half().numpy())


@pytest.mark.parametrize(
    ("flags", "fmt", "core"),
    [
        (["--q8"], Q8(), False),
        (["--q8", "--core", "--outliers", "0"], Q8(outliers=0), True),
        (["--q8", "--q8-ranges", "slice"], Q8("slice"), False),
        (["--no-core"], FP16(), False),
    ],
)
def test_flags_reach_the_bytes(capsys, source, out, flags, fmt, core):
    succeeds(capsys, "convert", "--model", source, "--out", out, *flags)
    tensors, prefix = stored(out, fmt.name), "layers.2.feed_forward.experts.0.w2."
    down = load_file(source / "model.safetensors")["model.layers.2.mlp.down_proj.weight"]
    ours = {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}
    cases.assert_same_bytes(ours, reference.encode(down.float().numpy(), fmt))
    assert ("layers.0.attention.wq.core" in tensors) == core
    succeeds(capsys, "verify", out)


def test_both_formats_at_once_in_pieces_equal_the_reference_one_by_one(
    source, tmp_path, monkeypatch
):
    for flag in ("fp16", "q8"):
        convert(source, tmp_path / "apart", backend="reference", quiet=True, **{flag: True})
    monkeypatch.setattr(plan, "PIECE_BYTES", 900)
    indexes = convert(source, tmp_path / "both", fp16=True, q8=True, quiet=True)
    assert [path.name.split(".")[0] for path in indexes] == ["buckets-FP16", "buckets-Q8"]
    for kind in ("FP16", "Q8"):
        cases.assert_same_bytes(stored(tmp_path / "both", kind), stored(tmp_path / "apart", kind))


def test_presets_write_beside_their_checkpoints(capsys, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mistral = shutil.copytree(source, tmp_path / "models/mistral")
    mixtral = models.save(tmp_path / "models/mixtral", "mixtral")
    before = models.snapshot(mistral)
    for _ in range(2):
        succeeds(capsys, "convert", "--mistral", "--mixtral", "--q8")
    assert before.items() < models.snapshot(mistral).items()
    assert index(mixtral)["metadata"]["config"]["model_type"] == "mixtral"
    succeeds(capsys, "convert", "--model", source)
    assert (tmp_path / "models/source/buckets-FP16.safetensors.index.json").exists()


def test_a_dry_run_prints_the_true_size_and_writes_nothing(capsys, source, out):
    plan = succeeds(capsys, "convert", "--model", source, "--out", out, "--q8", "--dry-run")
    assert not out.exists()
    convert(source, out, q8=True, quiet=True)
    size = sum(path.stat().st_size for path in out.glob("*.safetensors"))
    assert f"3 shards, {size / 1000:.1f} kB" in plan


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "name a source"),
        (["--model", "./nowhere"], "no such folder"),
        (["--model", "a\nb"], "no such folder"),
        (["--mistral", "--mixtral", "--out", "x"], "one source"),
        (["--model", ".", "--outliers", "3"], "add --q8"),
        (["--model", ".", "--q8", "--outliers", "9"], "0 to 8"),
        (["--model", ".", "--layers", "5-2"], "rising range"),
        (["--model", ".", "--layers", "2-3"], "layers 0-2"),
        (["--model", ".", "--revision", "main"], "is a folder"),
        (["--model", "config.json"], "give its folder"),
        (["--model", ".", "--out", "config.json"], "config.json"),
    ],
)
def test_bad_flags(capsys, source, monkeypatch, flags, cause):
    monkeypatch.chdir(source)
    assert cause in refuses(capsys, "convert", *flags)


@pytest.mark.parametrize("entry", [["effort.convert"], ["effort", "convert"], ["effort"]])
def test_entry_points_start_without_slow_imports(entry):
    result = python("-X", "importtime", "-m", *entry, "--version")
    assert result.stdout == f"effort {__version__}\n"
    assert not re.search(r"\| +(numpy|mlx|numba|transformers)\b|Warning", result.stderr)


def test_a_terminal_gets_a_bar(source, out):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "effort.convert", "--model", source, "--out", out]
    environment = os.environ | {"TQDM_NCOLS": "80", "TQDM_NROWS": "24"}
    subprocess.run([*command, "--backend", "reference"], stderr=theirs, check=True, env=environment)
    assert re.search(rb"%\|.*B/s", os.read(ours, 1 << 16))
