"""A GGUF model gives the same files from wherever it lies: split, in a folder, or on the Hub."""

import shutil

import pytest

from effort.convert import convert
from effort.errors import EffortError
from effort.io import gguf_names
from effort.store import cache
from tests import models
from tests.cases import assert_same_bytes
from tests.converting.helpers import converted, refusal
from tests.exchange import llama_cpp
from tests.sources.gguf_files import rewritten
from tests.sources.make_samples import SAMPLES

LLAMA = SAMPLES / "llama3.gguf"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    return converted(LLAMA, out), models.snapshot(out)


def test_split_by_llama_cpp(capsys, tmp_path, out, whole):
    llama_cpp.call("llama-gguf-split", "--split-max-tensors", 8, LLAMA, tmp_path / "m")
    parts = sorted(tmp_path.glob("*.gguf"))
    assert len(parts) == 3 and len({cache.for_source(part) for part in parts}) == 1
    for number, given in enumerate((parts[1], tmp_path)):
        converted(given, tmp_path / str(number))
        assert models.snapshot(tmp_path / str(number)) == whole[1]
    shutil.copy(parts[1], parts[2])
    assert "is part 2 of 3, but is named as part 3" in refusal(capsys, parts[0], out)
    parts[2].unlink()
    assert f"lacks {parts[2].name}" in refusal(capsys, parts[0], out)


def test_a_name_without_an_ending_as_ollama_keeps_it(tmp_path, out, whole):
    converted(shutil.copy(LLAMA, tmp_path / "sha256-0a1b"), out)
    assert models.snapshot(out) == whole[1]


def test_a_folder_must_hold_one_model(capsys, tmp_path, out, whole):
    (folder := tmp_path / "files").mkdir()
    shutil.copy(LLAMA, folder / "a.gguf")
    for other in ("mmproj-a-f16.gguf", "._a.gguf", "mtp-a.gguf"):
        (folder / other).write_text("no model")
    assert_same_bytes(converted(folder, tmp_path / "one"), whole[0])
    shutil.copy(LLAMA, folder / "b.gguf")
    assert "give one of a.gguf, b.gguf" in refusal(capsys, folder, out)


@pytest.mark.parametrize("kind", ["mtp", "eagle3", "dflash", "dspark"])
def test_a_draft_is_taken_only_by_its_name(kind):
    model, draft = "gpt-oss-20b-MXFP4.gguf", f"{kind}-gpt-oss-20b-Q8_0.gguf"
    assert gguf_names.choose([model, draft], None, "org/m") == model
    assert gguf_names.choose([model, draft], draft, "org/m") == draft


@pytest.fixture
def repository(hub, waits, tmp_path):
    """Two kinds of the same name, one of them in parts in a folder of its own."""
    folder = hub.repositories["org/m-GGUF"] = tmp_path / "repository"
    (folder / "Q8_0").mkdir(parents=True)
    rewritten(LLAMA, folder / "Q8_0/m-Q8_0.gguf", split_max_tensors=12)
    shutil.copy(SAMPLES / "mistral.gguf", folder / "m-Q4_K_M.gguf")
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return folder


def test_the_hub_gives_only_the_finest_kind_and_then_the_cache_does(hub, repository, out, whole):
    convert("org/m-GGUF", out, q8=True, dry_run=True, quiet=True)
    assert not hub.downloads
    assert_same_bytes(converted("org/m-GGUF", out), whole[0])
    assert sorted(hub.downloads) == [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    hub.stop()
    assert_same_bytes(converted("org/m-GGUF:Q8_0", out.with_name("offline")), whole[0])


@pytest.mark.parametrize("name", ["org/m-GGUF:q4_k_m", "hf.co/org/m-GGUF/m-Q4_K_M.gguf"])
def test_a_tag_or_a_name_picks_the_file(hub, repository, out, name):
    converted(name, out)
    assert hub.downloads == ["m-Q4_K_M.gguf"]


def test_a_refusal_costs_no_download(hub, repository, out):
    with pytest.raises(EffortError, match=r"has no Q2_K.*m-Q4_K_M\.gguf"):
        converted("org/m-GGUF:Q2_K", out)
    rewritten(LLAMA, repository / "m-Q2_K.gguf", {"general.architecture": "rwkv7"})
    with pytest.raises(EffortError, match="rwkv7"):
        converted("org/m-GGUF:Q2_K", out)
    assert not hub.downloads
