"""Repositories as sources, served by a fake Hub on loopback."""

import functools
import shutil

import pytest
from huggingface_hub import constants

from effort.convert import PRESETS, convert
from effort.errors import EffortError
from tests import models, running
from tests.cases import assert_same_bytes
from tests.converting.fake_hub import COMMIT
from tests.converting.helpers import converted, index, stored


@pytest.fixture
def effort(waits, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_PROGRESS_BARS", True)
    return functools.partial(running.run, capsys)


def weights(names):
    return sorted(name for name in names if name.endswith((".safetensors", ".bin")))


CONVERT = "convert", "--q8", "--backend", "reference"


def test_only_what_is_needed_is_fetched_and_then_works_offline(
    hub, effort, source, tmp_path, monkeypatch
):
    for extra in ("consolidated.safetensors", "pytorch_model.bin", "params.json", "modeling.py"):
        (source / extra).write_text("not wanted")
    command = *CONVERT, "--model", "org/tiny", "--revision", "v1"
    plan = effort(*command, "--dry-run")
    assert "kB from the Hub" in plan.out and not weights(hub.downloads)

    assert effort(*command).code == 0
    assert weights(hub.downloads) == ["model.safetensors"] and "modeling.py" not in hub.downloads
    out = tmp_path / "models/tiny"
    assert_same_bytes(stored(out), converted(source, tmp_path / "local"))
    assert (
        index(out)["metadata"]["source"].items()
        >= {
            "repository": "org/tiny",
            "revision": COMMIT,
            "base_model": "org/tiny",
            "name": "tiny",
        }.items()
    )
    assert weights(models.snapshot(out)) == weights(p.name for p in out.glob("buckets-*"))

    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert effort(*command, "--out", "offline").code == 0
    hub.stop()
    assert effort(*command, "--out", "unplugged").code == 0
    for folder in ("offline", "unplugged"):
        assert models.snapshot(tmp_path / folder) == models.snapshot(out)


def test_named_templates_come_along(hub, effort, source, tmp_path):
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tool_use.jinja").write_text("with tools")
    assert effort("export", "--model", "org/tiny", "--format", "hf", "--out", "new").code == 0
    assert "with tools" in (tmp_path / "new/tokenizer_config.json").read_text()


def test_a_range_of_layers_fetches_only_its_shards(hub, effort, tmp_path):
    sharded = models.save(tmp_path / "sharded", saving={"max_shard_size": "30KB"})
    hub.repositories["org/sharded"] = sharded
    assert effort(*CONVERT, "--model", "org/sharded", "--layers", "1").code == 0
    assert 0 < len(weights(hub.downloads)) < len(weights(models.snapshot(sharded))) - 2


def test_the_preset_says_the_size_first(hub, effort, source, tmp_path):
    hub.repositories[PRESETS["mistral"]] = source
    said = effort(*CONVERT, "--mistral").out
    assert said.index("download: ") < said.index("layer 1/3")
    assert index(tmp_path / "models/mistral")["metadata"]["source"]["revision"] == COMMIT


def test_each_refusal_has_its_own_message_and_fetches_no_weights(hub, effort, source, monkeypatch):
    def error(*flags):
        result = effort(*CONVERT, *flags)
        assert result.code == 1 and result.err.count("\n") == 1, result.err
        return result.err

    hub.repositories[PRESETS["mistral"]] = source
    hub.gated.add(PRESETS["mistral"])
    assert "is gated: accept its terms" in error("--mistral")
    assert "not found on the Hub" in error("--model", "org/other")
    assert "no such revision" in error("--model", "org/tiny", "--revision", "v9")
    # Room for the output, but not for the download as well.
    scarce = shutil.disk_usage(".")._replace(free=4e5)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: scarce)
        assert "not enough disk space" in error("--model", "org/tiny")
    models.edit_tensors(source, lambda tensors: tensors.pop("model.norm.weight"))
    assert "no model.norm.weight" in error("--model", "org/tiny")
    assert not weights(hub.downloads)
    hub.repositories["org/planned"] = models.save(source.with_name("planned"))
    assert effort(*CONVERT, "--model", "org/planned", "--dry-run").code == 0
    hub.stop()
    assert "cannot reach the Hub" in error("--model", "org/unseen")
    assert "cannot reach the Hub" in error("--model", "org/planned")


def test_of_a_bucket_repository_only_one_format_is_fetched(hub, effort, source, out):
    convert(source, out, fp16=True, q8=True, quiet=True)
    hub.repositories["org/buckets"] = out
    result = effort("generate", "--model", "org/buckets", "--prompt", "The", "--max-tokens", "2")
    assert result.code == 0, result.err
    assert weights(hub.downloads) == weights(p.name for p in out.glob("*Q8*"))


STAGES = ["list", "HEAD", "header", "GET"]


@pytest.mark.parametrize("stage", STAGES)
def test_a_rate_limit_is_waited_out(hub, waits, out, stage):
    hub.failures[stage] = [(429, {"Retry_After": 30})] * 3
    assert convert("org/tiny", out, q8=True, quiet=True)
    assert waits and min(waits) >= 30


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    ("status", "headers", "cause"),
    [
        (402, {"X_Error_Code": "EgressLimitReached"}, "402.*download allowance"),
        (429, {}, "429.*too many requests"),
        (503, {}, "503.*try again later"),
        (403, {"X_Error_Message": "Access to this resource is disabled."}, "been disabled"),
    ],
)
def test_the_hubs_refusal_is_named(hub, waits, out, stage, status, headers, cause):
    hub.failures[stage] = [(status, headers)] * 20
    with pytest.raises(EffortError, match=cause):
        convert("org/tiny", out, q8=True, quiet=True)


def test_a_login_page_in_the_hubs_place(hub, waits, out):
    hub.failures["list"] = [(200, {})]
    with pytest.raises(EffortError, match="cannot reach the Hub"):
        convert("org/tiny", out, q8=True, quiet=True)


@pytest.mark.parametrize("kind", [RuntimeError, ConnectionError, PermissionError])
def test_a_failed_transfer_is_named(hub, waits, out, monkeypatch, kind):
    """These are the types that hf_xet raises."""
    from huggingface_hub import file_download

    transfer = file_download.http_get

    def failing(url, *arguments, **options):
        if url.endswith(".safetensors"):
            raise kind("CAS service error\nin detail")
        transfer(url, *arguments, **options)

    monkeypatch.setattr(file_download, "http_get", failing)
    with pytest.raises(EffortError, match=r"model.safetensors.*\(CAS service error\).*DISABLE_XET"):
        convert("org/tiny", out, q8=True, quiet=True)
