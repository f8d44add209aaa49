"""The folder commands on families whose tensors and config keys are not Llama's."""

import json

import pytest

from effort import store
from effort.convert import convert
from effort.quality import analysis
from tests import models, tiny
from tests.converting.helpers import flipped
from tests.running import refuses, succeeds


@pytest.mark.parametrize(
    ("family", "experts", "role"),
    [("gpt2", 0, "mlp.c_proj"), ("qwen3_moe", 4, "mlp.switch_mlp.up_proj")],
)
def test_verify_inspect_mend_merge_and_split(capsys, tmp_path, out, family, experts, role):
    source = tmp_path / "source"
    tiny.build(tiny.config_of(family, layers=2)).save_pretrained(source)
    convert(source, out, planes=True, quiet=True)
    lines = succeeds(capsys, "verify", out, "--model", source).splitlines()[1:]
    assert all(0.004 < float(line.split()[0]) < 0.008 for line in lines)

    facts = json.loads(succeeds(capsys, "inspect", out, "--json"))["model"]
    assert (facts["type"], facts["layers"], facts["experts"]) == (family, 2, experts)
    assert role in analysis.by_layer(analysis.estimated_errors(store.open_store(out)))

    want = models.snapshot(out)
    for name in want:
        with flipped(out / name, len(want[name]) // 2):
            assert name in refuses(capsys, "verify", out)
            convert(source, out, planes=True, quiet=True)
            assert models.snapshot(out) == want

    succeeds(capsys, "merge", "--base", out, "--ranks", 2, "--out", tmp_path / "two")
    flags = "--take", "*.mlp.*", out, "--out", tmp_path / "both"
    succeeds(capsys, "merge", "--base", tmp_path / "two", *flags)
    for slot, fmt in store.open_store(tmp_path / "both").formats.items():
        assert (fmt.ranks == 4) == (".mlp." in slot.name)

    flags = "--text", source / "config.json", "--budget", "1MB", "--out", tmp_path / "table"
    for model in (source, out):
        assert f"a '{family}' model" in refuses(capsys, "split", "--model", model, *flags)
