"""Damaged headers, configs and indexes end in one line or in success, never in a traceback."""

import json
import random
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from effort.convert import convert
from tests import models
from tests.converting.test_layouts import in_mistrals_layout
from tests.running import refuses, run

ODD = st.sampled_from([
    None, True, 0, -1, 1, 3, 2**31, 2**70, 0.5, float("nan"), float("inf"), "", "x", "../x", "\0",
    "\ud800", "F32", "mixtral", "qwen3", "mistral3", [], [0], [1, 2], [[]], ["x"], {}, {"a": {}},
])  # fmt: skip


def damage(data, value):
    """Replace or delete one node of a JSON value."""
    keys = list(value) if isinstance(value, dict) else list(range(len(value)))
    key = data.draw(st.sampled_from(keys))
    inner = value[key]
    if inner and isinstance(inner, dict | list) and data.draw(st.integers(0, 4)):
        damage(data, inner)
    elif data.draw(st.integers(0, 4)):
        value[key] = data.draw(ODD)
    else:
        del value[key]


def damaged(data, path):
    raw = path.read_bytes()
    start, stop = 0, len(raw)
    if path.suffix == ".safetensors":
        start, stop = 8, 8 + int.from_bytes(raw[:8], "little")
    if not data.draw(st.integers(0, 4)):
        at = data.draw(st.integers(0, stop - 1))
        return raw[:at] + data.draw(st.binary(max_size=4)) + raw[at + 1 :]
    value = json.loads(raw[start:stop])
    damage(data, value)
    text = json.dumps(value).encode()
    return len(text).to_bytes(8, "little")[:start] + text + raw[stop:]


def check(capsys, data, path, *commands):
    original = path.read_bytes()
    path.write_bytes(damaged(data, path))
    try:
        for command in commands:
            result = run(capsys, *command)
            assert result.code == 0 or result.err.count("\n") == 1, result.err
    finally:
        path.write_bytes(original)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("damage")
    models.save(root / "sharded", "mixtral", saving={"max_shard_size": "200KB"})
    in_mistrals_layout(models.save(root / "plain"), root / "own")
    convert(root / "plain", root / "buckets", q8=True, quiet=True)
    return root


@pytest.mark.parametrize(
    "pattern",
    ["sharded/config.json", "sharded/*.index.json", "sharded/model-00001-*", "own/params.json"],
)
@settings(max_examples=80)
@given(data=st.data())
def test_a_damaged_source(capsys, folders, out, pattern, data):
    (path,) = folders.glob(pattern)
    shutil.rmtree(out, ignore_errors=True)
    check(capsys, data, path, ["convert", "--model", path.parent, "--out", out, "--q8"])


@pytest.mark.parametrize("pattern", ["*.index.json", "*-00002-of-*"])
@settings(max_examples=80)
@given(data=st.data())
def test_a_damaged_bucket_folder(capsys, folders, out, pattern, data):
    shutil.rmtree(out, ignore_errors=True)
    (path,) = shutil.copytree(folders / "buckets", out).glob(pattern)
    again = ["convert", "--model", folders / "plain", "--out", out, "--q8"]
    check(capsys, data, path, ["verify", out], ["inspect", out], again)


def test_verify_finds_any_flipped_bit(capsys, source, out):
    convert(source, out, fp16=True, q8=True, quiet=True)
    rng = random.Random(0)
    for shard in sorted(out.glob("*.safetensors")):
        original = shard.read_bytes()
        header = 8 + int.from_bytes(original[:8], "little")
        places = [*rng.sample(range(300), 12), *rng.sample(range(header), 6), header - 1]
        for at in [*places, *rng.sample(range(len(original)), 4), len(original) - 1]:
            flipped = bytearray(original)
            flipped[at] ^= 1 << rng.randrange(8)
            shard.write_bytes(flipped)
            assert shard.name in refuses(capsys, "verify", out)
        shard.write_bytes(original)
