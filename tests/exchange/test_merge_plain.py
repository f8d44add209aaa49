import itertools
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.running import refuses, run, succeeds

LAYERS = (0, 2, 10)


def noise(dtype, *shape):
    """Any bits, NaNs among them."""
    return torch.randint(256, (*shape, dtype.itemsize), dtype=torch.uint8).view(dtype)[..., 0]


def bits(tensors):
    return {
        name: (t.dtype, t.shape, t.reshape(-1).view(torch.uint8).tolist())
        for name, t in tensors.items()
    }


def save(folder, tensors, **config):
    folder.mkdir()
    save_file({name: t.clone() for name, t in tensors.items()}, folder / "weights.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "any", **config}))
    return folder


def read(folder):
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    shards = {path.name: load_file(path) for path in folder.glob("*.safetensors")}
    assert index["weight_map"] == {name: shard for shard in shards for name in shards[shard]}
    return bits({name: t for shard in shards.values() for name, t in shard.items()})


def model(dtype, width=3):
    tensors = {"model.embed.weight": noise(torch.bfloat16, 5, 3), "step": noise(torch.int64)}
    for layer, part in itertools.product(LAYERS, ("attn", "mlp")):
        tensors[f"model.layers.{layer}.{part}.weight"] = noise(dtype, 3, width)
    return tensors | {"model.layers.2.empty": torch.zeros(0, 4)}


def test_bit_for_bit_with_one_shard_a_layer(tmp_path, capsys):
    ours, theirs = model(torch.bfloat16), model(torch.float8_e4m3fn)
    theirs["model.layers.2.mlp.weight_scale_inv"] = noise(torch.float32, 1, 1)
    base, other, out = save(tmp_path / "a", ours), save(tmp_path / "b", theirs), tmp_path / "out"
    flags = "--take", "*.mlp.*", other, "--drop", "*.0.attn.*"
    succeeds(capsys, "merge", "--base", base, *flags, "--out", out)
    expected = ours | {name: t for name, t in theirs.items() if ".mlp." in name}
    del expected["model.layers.0.attn.weight"]
    assert read(out) == bits(expected)
    outer, *layers = (load_file(out / f"model-0000{n}-of-00003.safetensors") for n in range(4))
    assert outer.keys() == {"model.embed.weight", "step"}
    assert [{int(name.split(".")[2]) for name in shard} for shard in layers] == [{0}, {2}, {10}]
    assert (out / "config.json").read_text() == (base / "config.json").read_text()

    result = run(capsys, "merge", "--base", out, "--take", "*.mlp.*", base, "--out", tmp_path / "c")
    assert "lacks 1 tensors" in result.err and "weight_scale_inv" in result.err


@pytest.mark.parametrize(
    ("tensors", "config", "pattern", "named"),
    [
        (model(torch.float16), {}, "*.ffn.*", "matches no tensor"),
        (model(torch.float16), {"model_type": "other"}, "*", "model_type is 'any' and 'other'"),
        (model(torch.float16, width=4), {}, "step", "is [3, 3] and [3, 4]"),
        ({"model.layers.5.mlp.weight": torch.zeros(3, 3)}, {}, "*", "layer 5"),
    ],
)
def test_refusals(tensors, config, pattern, named, tmp_path, capsys):
    base, other = (
        save(tmp_path / "a", model(torch.float16)),
        save(tmp_path / "b", tensors, **config),
    )
    flags = "--take", pattern, other, "--out", tmp_path / "out"
    assert named in refuses(capsys, "merge", "--base", base, *flags)


@pytest.fixture
def experts(tmp_path):
    """The command, and the tensors that it should write. Layer 0 keeps the base's experts."""
    ours = {"output.weight": noise(torch.float16, 2, 2)}
    for layer, name in itertools.product(LAYERS, ("attn_q", "ffn_up_exps", "ffn_up_shexp")):
        ours[f"blk.{layer}.{name}.weight"] = noise(torch.bfloat16, 2, 2)
    expected = {n: t for n, t in ours.items() if "_exps" not in n or n.startswith("blk.0.")}
    parts = ("quant", "weight"), ("scale", "scale")
    for layer, node, expert, matrix, (part, ending) in itertools.product(
        (2, 10), range(2), range(3), ("gate", "up", "down"), parts
    ):
        size = "7Byte_" * (layer == 10)
        path = tmp_path / f"kt/_layer_{layer}/_numa_{node}/INT4_{matrix}_{expert}_{size}{part}_.kt"
        path.parent.mkdir(parents=True, exist_ok=True)
        data = noise(torch.int8, 7)
        path.write_bytes(data.numpy().tobytes())
        expected[f"blk.{layer}.ffn_{matrix}_exps.{expert}.numa.{node}.{ending}"] = data
    flags = "--take", "*_exps.*", tmp_path / "kt", "--out", tmp_path / "out"
    return ("merge", "--base", save(tmp_path / "base", ours), *flags), expected


def test_ktransformers_experts_replace_the_bases(experts, tmp_path, capsys):
    command, expected = experts
    succeeds(capsys, *command)
    assert read(tmp_path / "out") == bits(expected)


def test_a_missing_or_short_expert_file_is_named(experts, tmp_path, capsys):
    missing = tmp_path / "kt/_layer_2/_numa_1/INT4_down_2_scale_.kt"
    missing.unlink()
    assert f"{missing} is missing" in refuses(capsys, *experts[0])
    short = tmp_path / "kt/_layer_10/_numa_0/INT4_up_1_7Byte_quant_.kt"
    short.write_bytes(b"12345")
    assert f"{short} is cut short" in refuses(capsys, *experts[0])
