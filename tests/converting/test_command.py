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

from effort import __version__, reference, store
from effort.convert import convert
from effort.formats import FP16, Q8, Planes
from effort.pipeline import plan
from tests import cases, models
from tests.converting.helpers import index, python, stored, unseal
from tests.running import refuses, run, succeeds


def test_fp16_has_what_the_original_engine_opens(capsys, source, out):
    before = models.snapshot(source)
    lines = succeeds(capsys, "convert", "--model", source, "--out", out, "--fp16").splitlines()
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
        (["--planes"], Planes(), False),
        (["--planes", "--ranks", "2", "--core"], Planes(2), True),
        (["--fp16", "--no-core"], FP16(), False),
        ([], Planes(), False),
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


@pytest.mark.parametrize("tied", [False, True])
def test_all_formats_at_once_in_pieces_equal_the_reference_one_by_one(tmp_path, monkeypatch, tied):
    source = models.save(tmp_path / "source", tie_word_embeddings=tied)
    flags = dict.fromkeys(("fp16", "q8", "planes"), True)
    for flag in flags:
        convert(source, tmp_path / "apart", backend="reference", quiet=True, **{flag: True})
    monkeypatch.setattr(plan, "PIECE_BYTES", 900)
    indexes = convert(source, tmp_path / "all", quiet=True, **flags)
    kinds = "FP16", "Q8", "Planes"
    assert [path.name.split(".")[0] for path in indexes] == [f"buckets-{kind}" for kind in kinds]
    for kind, version in zip(kinds, (1, 1, 2), strict=True):
        cases.assert_same_bytes(stored(tmp_path / "all", kind), stored(tmp_path / "apart", kind))
        assert index(tmp_path / "all", kind)["metadata"]["format_version"] == version
    assert store.open_store(tmp_path / "all").kind == "Planes"


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_fewer_ranks_are_the_first_of_all_four(capsys, source, tmp_path, out, ranks):
    whole = store.open_store(convert(source, tmp_path / "whole", planes=True, quiet=True)[0])
    command = "convert", "--model", source, "--out", out, "--planes"
    said = succeeds(capsys, *command, "--ranks", ranks)
    assert len(re.findall(r"^layer \d/3: .*B in .* s.*ETA", said, re.MULTILINE)) == 3
    cut = store.open_store(out)
    for slot, fmt in cut.formats.items():
        assert fmt == Planes(max(ranks + 1, 3) if slot == cut.head else ranks)
        cases.assert_same_bytes(cut.matrix(slot).tensors, whole.matrix(slot, ranks).tensors)
    assert "other settings" in refuses(capsys, *command)
    succeeds(capsys, *command, "--force")
    assert models.snapshot(out) == models.snapshot(tmp_path / "whole")


@pytest.mark.parametrize("name", ["lm_head.weight", "model.layers.1.mlp.up_proj.weight"])
@pytest.mark.parametrize("value", ["nan", "1e9"])
def test_planes_names_a_value_that_does_not_fit(capsys, source, out, name, value):
    models.edit_tensors(source, lambda tensors: tensors[name][3, 4].fill_(float(value)))
    assert name in refuses(capsys, "convert", "--model", source, "--out", out, "--planes")
    assert not list(out.glob("*.json")) and not list(out.glob(".*"))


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
    assert (tmp_path / "models/source/buckets-Planes.safetensors.index.json").exists()


@pytest.mark.parametrize("flags", [["--q8"], ["--planes"], ["--planes", "--ranks", "2"]])
def test_a_dry_run_prints_the_true_size_and_writes_nothing(capsys, source, out, flags):
    plan = succeeds(capsys, "convert", "--model", source, "--out", out, *flags, "--dry-run")
    assert not out.exists()
    succeeds(capsys, "convert", "--model", source, "--out", out, *flags)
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
        (["--model", ".", "--q8", "--ranks", "2"], "add --planes"),
        (["--model", ".", "--planes", "--ranks", "5"], "1 to 4"),
        (["--model", ".", "--planes", "--ranks", "0"], "1 to 4"),
        (["--model", ".", "--threads", "0"], "--threads"),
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


@pytest.mark.parametrize(
    "command",
    [
        "convert --model . --out @",
        "convert --model @",
        "verify @",
        "verify . --model @",
        "inspect . --plot @.png",
        "merge --base . --out @",
        "merge --base . --take * @ --out ../merged",
        "split --activations @ --counts 1 --out ../table",
        "split --activations . --counts @ --out ../table",
        "split --activations . --counts 1 --out @",
        "export --model . --format hf --out @",
        "export --model @ --format hf --out ../hf",
        "generate --model @ --prompt The",
    ],
)
def test_the_home_folder_of_nobody(capsys, buckets, monkeypatch, command):
    monkeypatch.chdir(buckets)
    words = command.replace("@", "~no-such-user/x").split()
    assert "~no-such-user is not a home folder" in refuses(capsys, *words)


def test_a_checkpoints_terminal_escapes_are_shown_as_text(capsys, source, out):
    escape, folder = "\x1b]0;\x9b2J\n", source.rename(source.with_name("a\x1b[2Jb"))
    models.edit_json(folder / "config.json", note=escape)
    said = [run(capsys, "convert", "--model", folder, "--out", out, "--q8")]
    path = unseal(out / store.index_name("Q8"))
    odd = {"source": {escape: escape}, "effort_version": escape}
    models.edit_json(path, metadata=index(out)["metadata"] | odd)
    said += [run(capsys, "inspect", out), run(capsys, "inspect", out, "--json")]
    models.edit_json(folder / "config.json", note=escape * 2, **{escape: 1})
    said.append(run(capsys, "convert", "--model", folder, "--out", out, "--q8"))
    models.edit_tensors(folder, lambda t: t.update({escape: t["model.norm.weight"].clone()}))
    said.append(run(capsys, "convert", "--model", folder, "--out", out, "--q8"))
    for result in said:
        text = result.out + result.err
        assert re.search(r"\\(x|u00)1b", text) and text.replace("\n", "").isprintable()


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
