"""Damaged headers, configs and indexes end in one line, or in the undamaged result."""

import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from effort import store
from effort.convert import convert
from tests import models
from tests.converting.helpers import unseal
from tests.converting.test_layouts import in_mistrals_layout
from tests.running import run, succeeds

ODD = st.sampled_from([
    None, True, 0, -1, 1, 3, 2**31, 2**70, 0.5, float("nan"), float("inf"), "", "x", "../x", "\0",
    "\ud800", "F32", "mixtral", "qwen3", "mistral3", [], [0], [1, 2], [[]], ["x"], {}, {"a": {}},
])  # fmt: skip
ARITHMETIC = ("rms_norm_eps", "num_experts_per_tok", "sliding_window", "max_position_embeddings")


def examples(most):
    return pytest.mark.parametrize("count", [most // 5, pytest.param(most, marks=pytest.mark.slow)])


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


def check(capsys, data, path, *jobs):
    """Each job is a command, and a function of its stdout that gives what it has computed."""
    original = path.read_bytes()
    path.write_bytes(damaged(data, path))
    try:
        for command, computed, undamaged in jobs:
            result = run(capsys, *command)
            if result.code:
                assert result.err.count("\n") == 1, result.err
            else:
                assert computed(result.out) == undamaged
    finally:
        path.write_bytes(original)


def tensors(folder):
    opened = store.open_store(folder)
    return {name: (t.spec, t.read().tobytes()) for name, t in opened.tensors.items()}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("damage")
    models.save(root / "sharded", "mixtral", saving={"max_shard_size": "200KB"})
    in_mistrals_layout(models.save(root / "plain"), root / "own")
    for name in ("sharded", "own", "plain"):
        convert(root / name, root / f"{name} buckets", q8=True, quiet=True)
    return root


@pytest.mark.parametrize(
    "pattern",
    ["sharded/config.json", "sharded/*.index.json", "sharded/model-00001-*", "own/params.json"],
)
@examples(60)
def test_a_damaged_source(capsys, folders, out, pattern, count):
    (path,) = folders.glob(pattern)

    def computed(_):
        """A damaged config can be another sound one. Then what it states must have been kept."""
        config = store.open_store(out).config
        stated = json.loads(path.read_bytes()) if path.name == "config.json" else {}
        lost = [k for k in ARITHMETIC if stated.get(k) not in (None, config.get(k))]
        return tensors(out), lost

    command = "convert", "--model", path.parent, "--out", out, "--q8"
    undamaged = tensors(f"{path.parent} buckets"), []

    @settings(max_examples=count)
    @given(st.data())
    def example(data):
        shutil.rmtree(out, ignore_errors=True)
        check(capsys, data, path, (command, computed, undamaged))

    example()


@pytest.mark.parametrize("pattern", ["*.index.json", "*-00002-of-*"])
@pytest.mark.parametrize("sealed", [True, False], ids=["today's", "the first release's"])
@examples(30)
def test_a_damaged_bucket_folder(capsys, folders, out, pattern, sealed, count):
    @settings(max_examples=count)
    @given(st.data())
    def example(data):
        check_buckets(capsys, folders, out, pattern, sealed, data)

    example()


def check_buckets(capsys, folders, out, pattern, sealed, data):
    shutil.rmtree(out, ignore_errors=True)
    (path,) = shutil.copytree(folders / "plain buckets", out).glob(pattern)
    if not sealed:
        unseal(out / store.index_name("Q8"))

    def held(_):
        """Without a checksum, nothing can vouch for the config."""
        return tensors(out), sealed and models.snapshot(out)

    def sizes(said):
        facts = json.loads(said)
        return facts if sealed else (facts["format"], facts["bits_per_weight"])

    inspect = "inspect", out, "--json"
    jobs = [
        (("verify", out), held, held("")),
        (inspect, sizes, sizes(succeeds(capsys, *inspect))),
        (("convert", "--model", folders / "plain", "--out", out, "--q8"), held, held("")),
    ]
    check(capsys, data, path, *jobs)
