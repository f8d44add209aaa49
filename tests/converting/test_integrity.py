"""A folder never lies: damage to any file is named, and converting again mends it."""

import json
import random
import shutil

import pytest

import effort
from effort import store
from effort.convert import convert
from effort.errors import EffortError
from effort.io import commit
from effort.io.tensorfile import Header
from effort.runtime import loading
from tests import models
from tests.converting.helpers import flipped, unseal
from tests.running import refuses, run, succeeds

FLAGS = ["fp16", "q8", "planes"]
every_format = pytest.mark.parametrize("flag", FLAGS)


def make(source, out, *flags, **options):
    return convert(source, out, quiet=True, **dict.fromkeys(flags, True), **options)[-1]


def load(index, ranks=None, verify=True):
    return loading.load_buckets(store.open_store(index, verify=verify), ranks, "reference")


@every_format
def test_a_flipped_bit_in_any_file_is_named_and_mended(capsys, source, out, flag):
    make(source, out, flag)
    want, rng = models.snapshot(out), random.Random(0)
    assert len(want) >= 9
    for name, data in want.items():
        path = out / name
        for at in (rng.randrange(min(len(data), 400)), *rng.sample(range(len(data)), 2)):
            with flipped(path, at, rng.randrange(8)):
                assert name in refuses(capsys, "verify", out)
                with pytest.raises(EffortError, match=name):
                    load(out)
                make(source, out, flag)
                assert models.snapshot(out) == want


@pytest.mark.parametrize(
    "command", [["generate", "--prompt", "The", "--max-tokens", 1], ["serve", "--port", 0]]
)
def test_the_commands_refuse_in_one_line(capsys, source, out, command):
    make(source, out, "q8")
    for path in out.iterdir():
        with flipped(path, path.stat().st_size // 2):
            assert path.name in refuses(capsys, *command, "--model", out)


@pytest.mark.parametrize(("flag", "sealed"), [*((flag, True) for flag in FLAGS), ("fp16", False)])
def test_a_whole_load_checks_every_tensor(source, out, flag, sealed):
    index = make(source, out, flag)
    if not sealed:
        unseal(index)
    for name, tensor in store.open_store(index).tensors.items():
        if not name.startswith(("layers.0.", "layers.1.")):
            at = tensor.offset + tensor.spec.nbytes - 1
            with flipped(tensor.path, at), pytest.raises(EffortError, match=tensor.path.name):
                load(index)


@every_format
def test_the_first_ranks_are_checked_without_reading_the_rest(source, out, flag, monkeypatch):
    index = make(source, out, flag)
    monkeypatch.delattr(Header, "fails_checksum")
    opened = store.open_store(index)
    slot, fmt = list(opened.formats.items())[-1]
    for ranks in (1, 3):
        for part in fmt.row_parts:
            wanted = opened.parts(slot, ranks)[part]
            end = wanted.offset + wanted.spec.nbytes
            with flipped(wanted.path, end):
                load(index, ranks)
            for at in (wanted.offset, end - 1):
                with flipped(wanted.path, at):
                    with pytest.raises(EffortError, match=f"{slot.name}.{part} has changed"):
                        effort.load_matrix(index, slot.name, ranks)
                    load(index, ranks, verify=False)


@pytest.mark.parametrize("step", [4, pytest.param(1, marks=pytest.mark.slow)])
def test_no_bit_of_an_index_can_turn_its_own_check_off(source, out, step):
    index = make(source, out, "planes")
    text = index.read_bytes()
    marks = b'\n    "checksum": "', b'\n    "files": {', b'"format_version": 2', b"e-0"
    for at in (text.index(mark) + offset for mark in marks for offset in range(len(mark) + 1)):
        for bit in range(at % step, 8, step):
            with flipped(index, at, bit), pytest.raises(EffortError, match=index.name):
                store.read_index(index)


def test_a_changed_config_in_the_index_is_found(capsys, source, out):
    index = make(source, out, "q8")
    index.write_text(index.read_text().replace("50000.0", "10000.0"))
    assert f"{index} is damaged" in refuses(capsys, "verify", out)
    assert store.open_store(out, verify=False).config["rope_theta"] == 10000


@pytest.mark.parametrize(
    "harm", [lambda p: p.unlink(), lambda p: p.write_bytes(p.read_bytes()[:50])]
)
def test_any_file_that_is_missing_or_cut_short(capsys, source, out, harm):
    make(source, out, "q8", "planes")
    want = models.snapshot(out)
    for name in want:
        harm(out / name)
        refuses(capsys, "verify", out)
        make(source, out, "q8", "planes")
        assert models.snapshot(out) == want


def test_a_damaged_index_is_no_leave_to_replace_a_conversion(capsys, source, out):
    make(source, out, "q8").write_text("{")
    before, command = models.snapshot(out), ("convert", "--model", source, "--out", out)
    assert "other settings" in refuses(capsys, *command, "--q8", "--outliers", 1)
    models.edit_tensors(source, lambda tensors: tensors["model.norm.weight"].neg_())
    assert "other weights" in refuses(capsys, *command, "--q8")
    assert "other weights" in refuses(capsys, *command, "--planes")
    assert models.snapshot(out) == before


def test_a_byte_order_mark_and_crlf_are_no_damage(capsys, source, out):
    make(source, out, "q8")
    for path in (*out.glob("*.json"), *out.glob("*.jinja")):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    saved = models.snapshot(out)
    assert run(capsys, "verify", out)[::2] == (0, "")
    make(source, out, "q8")
    assert models.snapshot(out) == saved


def test_a_folder_of_the_first_release_gains_checksums_only_by_force(capsys, source, out):
    index = make(source, out, "q8")
    want, old = models.snapshot(out), models.snapshot(unseal(index).parent)
    assert "--force adds them" in run(capsys, "verify", out).err
    (out / "tokenizer.json").write_bytes(want["tokenizer.json"][:99])
    assert "tokenizer.json" in refuses(capsys, "verify", out)
    make(source, out, "q8")
    assert models.snapshot(out) == old
    shards = {path: path.stat().st_ino for path in out.glob("*.safetensors")}
    make(source, out, "q8", force=True)
    assert models.snapshot(out) == want and all(p.stat().st_ino == n for p, n in shards.items())


@pytest.mark.parametrize("name", ["../victim", "/victim", "..", 7])
def test_a_journal_names_nothing_outside_its_folder(capsys, source, out, name):
    make(source, out, "q8")
    (out / commit.STAGING).mkdir()
    change = {"arriving": [], "leaving": [str(out.parent) + name if name == "/victim" else name]}
    (out / commit.STAGING / ".commit.json").write_text(json.dumps(change))
    (out.parent / "victim").touch()
    assert "is damaged" in refuses(capsys, "convert", "--model", source, "--out", out, "--q8")
    assert (out.parent / "victim").exists()


def test_damage_does_not_pass_into_a_merge_or_an_export(capsys, source, out, tmp_path):
    make(source, out, "planes")
    for path in out.iterdir():
        with flipped(path, path.stat().st_size // 2):
            for job in (("merge", "--base"), ("export", "--format", "hf", "--model")):
                assert path.name in refuses(capsys, *job, out, "--out", tmp_path / "copy")
    succeeds(capsys, "merge", "--base", out, "--out", tmp_path / "copy")
    shutil.copy(source / "config.json", tmp_path / "copy/tokenizer.json")
    assert "tokenizer.json" in refuses(capsys, "verify", tmp_path / "copy")
