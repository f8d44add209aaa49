"""`convert --format mlx` and `--format gguf`: sizes, places, refusals and resuming."""

import json
import shutil

import gguf
import pytest

import effort
from effort.checkpoint import open_checkpoint
from effort.convert import convert
from effort.io import sources
from effort.pipeline.standard import parameters
from effort.quantize.fit import Fit
from tests import models
from tests.fitting.conftest import stopped_at
from tests.running import refuses, succeeds

TEXT = {"calibration_tokens": 512, "quiet": True}
FLAGS = "--calibration-tokens", 512, "--bits", 5, "--format"
each_format = pytest.mark.parametrize("kind", ["mlx", "gguf"])


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide enough for K-quants."""
    sizes = {"hidden_size": 256, "intermediate_size": 288, "num_hidden_layers": 3}
    return models.save(tmp_path_factory.mktemp("wide") / "tiny", "llama", **sizes)


@pytest.fixture(scope="module")
def made(wide, tmp_path_factory):
    out = tmp_path_factory.mktemp("made")
    paths = convert(wide, out, format=["mlx", "gguf"], bits=[4, 5], **TEXT)
    assert [path.relative_to(out).parts[0] for path in paths] == [
        f"tiny-{kind}-{bits}bit" for kind in ("mlx", "gguf") for bits in (4, 5)
    ]
    return out


@each_format
@pytest.mark.parametrize("bits", [4, 5])
def test_the_whole_of_each_size_is_met_and_never_passed(wide, made, kind, bits):
    folder, count = (
        made / f"tiny-{kind}-{bits}bit",
        parameters(open_checkpoint(sources.locate(wide))),
    )
    assert 0.99 * bits < 8 * sum(path.stat().st_size for path in folder.iterdir()) / count <= bits
    assert f"--format {kind} --bits {bits}" in (folder / "README.md").read_text()


def test_the_slower_iq4_xs_is_used_only_where_q4_k_is_too_large(made):
    files = (next((made / f"tiny-gguf-{bits}bit").glob("*.gguf")) for bits in (4, 5))
    small, large = ({t.tensor_type.name for t in gguf.GGUFReader(f).tensors} for f in files)
    assert "IQ4_XS" in small - large and "Q4_K" in large


@each_format
def test_a_stopped_fit_shows_nothing_and_resumes_only_as_it_began(
    capsys, wide, made, tmp_path, kind
):
    out, source = tmp_path / f"tiny-{kind}-5bit", shutil.copytree(wide, tmp_path / "tiny")
    with stopped_at(2):
        convert(source, out, format=kind, bits=5, **TEXT)
    assert not list(out.glob("[!.]*"))
    command = "convert", "--model", source, "--out", out, *FLAGS, kind
    assert "fit to 5.0 bits" in refuses(capsys, *command, "--bits", 4)
    models.edit_tensors(source, lambda tensors: tensors["lm_head.weight"][:1].neg_())
    assert "other weights" in refuses(capsys, *command)
    models.edit_tensors(source, lambda tensors: tensors["lm_head.weight"][:1].neg_())
    printed = succeeds(capsys, *command)
    assert "kept 2 of 3 layers" in printed and "result: KL" in printed
    assert models.snapshot(out) == models.snapshot(made / out.name)


def test_only_an_earlier_fit_is_replaced_and_only_with_force(capsys, wide, made, tmp_path):
    out = shutil.copytree(made / "tiny-gguf-4bit", tmp_path / "out")
    command, before = ("convert", "--model", wide, *FLAGS, "mlx", "--out"), models.snapshot(out)
    assert "--force" in refuses(capsys, *command, out)
    assert "holds the source" in refuses(capsys, *command, wide, "--force")
    with stopped_at(1):
        convert(wide, out, format="mlx", bits=5, force=True, **TEXT)
    assert before.items() <= models.snapshot(out).items()
    succeeds(capsys, *command, out, "--force")
    assert not list(out.glob("*.gguf")) and "quantization" in json.loads(
        (out / "config.json").read_text()
    )
    (out / "README.md").write_text("My own model")
    assert "no fit wrote" in refuses(capsys, *command, out, "--force")


def test_a_gguf_file_can_be_named_and_spares_the_persons_notes(wide, tmp_path):
    (tmp_path / "mine.md").write_text("notes")
    with pytest.raises(effort.EffortError, match=r"mine\.md"):
        convert(wide, tmp_path / "mine.gguf", format="gguf", force=True, **TEXT)
    assert convert(wide, tmp_path / "a.gguf", format="gguf", memory="0.9MB", **TEXT) == [
        tmp_path / "a.gguf"
    ]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.gguf", "a.md", "mine.md"]
    assert 880_000 < (tmp_path / "a.gguf").stat().st_size <= 900_000


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--format mlx --bits 2", "give --bits 2."),
        ("--format gguf --memory 1kB", "the smallest gguf fit"),
        ("--format mlx --q8", "--q8 does not go"),
        ("--format mlx --planes", "--planes does not go"),
        ("--format gguf --bits 4 5 --out a.gguf", "one size"),
        ("--format mlx --out a.gguf", "--format gguf"),
    ],
)
def test_refusals_come_before_any_work(capsys, wide, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(Fit, "allocate")
    assert cause in refuses(capsys, "convert", "--model", wide, *flags.split())
    assert not list(tmp_path.iterdir())
