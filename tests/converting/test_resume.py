"""Whatever happens to a conversion, the same command ends with the same bytes."""

import errno
import random
import re
import resource
import shutil
import threading
import tracemalloc
from pathlib import Path

import pytest

from effort import store
from effort.convert import convert
from effort.formats import Q8
from effort.io import files
from effort.io.folders import Folder
from tests import models
from tests.converting.helpers import python, refusal, unseal
from tests.running import refuses, succeeds

CRASHING = Path(__file__).with_name("crashing.py")
both_formats = pytest.mark.parametrize("flag", ["q8", "planes"])


def finished(source, folder, flag="q8", **settings):
    convert(source, folder, quiet=True, **{flag: True}, **settings)
    return models.snapshot(folder)


def identities(folder):
    return {p.name: (p.stat().st_ino, p.stat().st_mtime_ns) for p in [folder, *folder.iterdir()]}


def fine_tune(source):
    """Changes one weight of one layer, and no name, size or date."""
    path = source / "model.safetensors"
    before = shutil.copy2(path, source.parent / "before")
    models.edit_tensors(source, lambda t: t["model.layers.1.mlp.up_proj.weight"][5, 5].fill_(3))
    shutil.copystat(before, path)


def crash(signal, operation, source, out, *flags):
    return python(
        CRASHING, signal, operation, "--model", source, "--out", out, "--q8", "--planes", *flags
    )


@pytest.mark.parametrize("step", [4, pytest.param(1, marks=pytest.mark.slow)])
def test_killed_at_random_points(source, tmp_path, step):
    operations = int(crash("SIGKILL", -1, source, tmp_path / "whole").stdout.split()[-1])
    want = models.snapshot(tmp_path / "whole")
    points = [*random.Random(0).sample(range(operations - 3), 6), operations - 1, operations - 3]
    signals, survivors = ["SIGINT"] * 4 + ["SIGKILL"] * 4, 0
    for point, signal in list(zip(points, signals, strict=True))[::-step]:
        out = tmp_path / f"{signal}{point}"
        result = crash(signal, point, source, out)
        assert result.returncode in (-9, 130) and "Traceback" not in result.stderr
        assert signal == "SIGKILL" or not list(out.glob(".*"))
        kept = {n: i for n, i in identities(out).items() if n.endswith(".safetensors")}
        assert finished(source, out, planes=True) == want
        assert kept.items() <= identities(out).items()
        survivors += len(kept)
    assert survivors


@pytest.mark.parametrize("fresh", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_kill_at_any_step_leaves_every_format_old_or_new(
    capsys, source, tmp_path, out, monkeypatch, fresh
):
    def seen(folder):
        found = Folder(folder)
        return {name: found.fetch(name).read_bytes() for name in found.names}

    def copying(function):
        def call(*arguments, **options):
            with lock:
                states.append(shutil.copytree(out, tmp_path / f"killed{len(states)}"))
                return function(*arguments, **options)

        return call

    old = {} if fresh else finished(source, out, planes=True)
    fine_tune(source)
    (source / "chat_template.jinja").unlink()
    models.edit_json(source / "generation_config.json", eos_token_id=7)
    want, states, lock = finished(source, tmp_path / "want", planes=True), [], threading.Lock()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copying(Path.replace))
        patch.setattr(Path, "unlink", copying(Path.unlink))
        assert finished(source, out, planes=True, force=True) == want
    outcomes = set()
    for state in states:
        outcomes.add(new := seen(state) == want)
        if fresh and not new:
            assert re.search("incomplete|no bucket files", refuses(capsys, "verify", state))
        else:
            assert new or seen(state) == old
            succeeds(capsys, "verify", state)
        finished(source, state, planes=True, force=True)
        assert {path.name: path.read_bytes() for path in state.iterdir()} == want
    assert outcomes == {False, True}


def test_a_replacement_that_the_first_release_had_committed(capsys, source, out):
    convert(source, out, q8=True, quiet=True)
    unseal(out / store.index_name("Q8"))
    want = models.snapshot(out)
    for name in (store.shard_name("Q8", 1, 3), "tokenizer.json"):
        shutil.copy(out / name, out / f"{name}.new")
    (out / store.shard_name("Q8", 1, 3)).write_text("the old one")
    succeeds(capsys, "verify", out)
    assert finished(source, out) == want


@pytest.mark.parametrize("seed", range(6))
def test_a_disk_that_fills(capsys, source, tmp_path, out, monkeypatch, seed):
    want = finished(source, tmp_path / "whole")
    room = random.Random(seed).randrange(sum(map(len, want.values())))
    write = files.AtomicFile.write

    def filling(self, data):
        nonlocal room
        room -= len(data)
        if room < 0:
            room = 10**9  # space that comes back must not hide the failure
            with files.naming_errors(self.path):
                raise OSError(errno.ENOSPC, "No space left on device")
        write(self, data)

    monkeypatch.setattr(files.AtomicFile, "write", filling)
    assert "No space left" in refusal(capsys, source, out)
    assert models.snapshot(out).items() < want.items()
    assert finished(source, out) == want


def test_a_write_that_the_system_refuses(source, tmp_path, out):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    flags = "--model", source, "--out", out, "--q8", "--backend", "reference"
    result = python("-m", "effort.convert", *flags, preexec_fn=limit)
    assert result.returncode == 1
    assert result.stderr.startswith("error: cannot write") and result.stderr.count("\n") == 1
    assert finished(source, out) == finished(source, tmp_path / "whole")


@both_formats
def test_a_finished_conversion_is_left_alone_and_a_damaged_one_repaired(source, out, flag):
    want, before = finished(source, out, flag), identities(out)
    finished(source, out, flag)
    assert identities(out) == before
    first, second, _ = sorted(out.glob("*.safetensors"))
    first.write_bytes(first.read_bytes()[:-1] + b"?")
    second.unlink()
    assert finished(source, out, flag) == want


@both_formats
def test_a_fine_tune_over_the_old_files_is_never_mixed_in(capsys, source, tmp_path, out, flag):
    convert(source, tmp_path / "partial", layers=range(2), quiet=True, **{flag: True})
    old = finished(source, out, flag)
    fine_tune(source)
    want = finished(source, tmp_path / "fresh", flag)
    assert want != old
    assert finished(source, tmp_path / "partial", flag) == want
    command = "convert", "--model", source, "--out", out
    assert "other weights" in refuses(capsys, *command, f"--{flag}")
    assert "other weights" in refuses(capsys, *command, "--fp16", "--force")
    assert models.snapshot(out) == old
    assert finished(source, out, flag, force=True) == want


def test_shards_of_other_settings_or_another_encoder_are_redone(source, tmp_path, out, monkeypatch):
    convert(source, out, q8=True, outliers=2, layers=range(1), quiet=True)
    with monkeypatch.context() as patch:
        patch.setattr(Q8, "revision", 0)
        convert(source, out, q8=True, layers=range(1, 2), quiet=True)
    assert finished(source, out) == finished(source, tmp_path / "fresh")


def test_a_failed_replacement_leaves_the_old_conversion(capsys, source, out):
    old = finished(source, out)
    models.edit_tensors(source, lambda t: t["model.layers.2.mlp.up_proj.weight"].fill_(1e9))
    refuses(capsys, "convert", "--model", source, "--out", out, "--q8", "--force", "--core")
    assert old.items() <= models.snapshot(out).items()
    succeeds(capsys, "verify", out)


@both_formats
def test_a_folder_that_holds_another_model(capsys, source, tmp_path, out, flag):
    other = models.save(tmp_path / "other", "qwen2")
    old = finished(source, out, flag)
    for folder, flags in (
        (out, [f"--{flag}"]),
        (out, ["--fp16", "--force"]),
        (source, ["--force"]),
    ):
        assert "another model" in refuses(
            capsys, "convert", "--model", other, "--out", folder, *flags
        )
    assert models.snapshot(out) == old
    assert finished(other, out, flag, force=True) == finished(other, tmp_path / "fresh", flag)

    (tmp_path / "app").mkdir()
    (tmp_path / "app/config.json").write_text('{"port": 80}')
    assert "config.json" in refusal(capsys, source, tmp_path / "app")


def test_a_second_run_into_the_folder_is_refused(capsys, source, out):
    with files.locked(out):
        assert "another run" in refusal(capsys, source, out)


@both_formats
def test_layers_from_several_machines(capsys, source, tmp_path, out, flag):
    for part in ("0", "1-2"):
        folder = tmp_path / part
        succeeds(
            capsys, "convert", "--model", source, "--out", folder, f"--{flag}", "--layers", part
        )
        assert not list(folder.glob("*.json"))
        shutil.copytree(folder, out, dirs_exist_ok=True)
    assert "kept 3 of 3" in succeeds(
        capsys, "convert", "--model", source, "--out", out, f"--{flag}"
    )
    assert models.snapshot(out) == finished(source, tmp_path / "whole", flag)


def test_memory_does_not_grow_with_the_experts(tmp_path):
    def peak(experts, run):
        shape = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 1}
        saving = {"save_original_format": False}
        source = tmp_path / f"source{run}"
        models.save(source, "mixtral", saving=saving, num_local_experts=experts, **shape)
        tracemalloc.start()
        convert(source, tmp_path / f"out{run}", q8=True, planes=True, backend="cpu", quiet=True)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(2, "that loads the kernels")
    assert peak(32, "many") < peak(2, "few") + 2**21  # thirty more experts are 47 MB
