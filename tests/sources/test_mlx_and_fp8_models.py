"""A Planes file from a quantized folder predicts as that folder does in its own library."""

import json

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import torch
from mlx_lm.utils import load_model
from transformers.quantizers import quantizer_finegrained_fp8

import effort
from effort.checkpoint import open_checkpoint
from effort.convert import convert
from effort.io.folders import Folder
from tests import models, tiny
from tests.running import refuses

TOKENS = np.random.default_rng(0).integers(3, 300, (1, 24))
UP = "model.layers.0.mlp.up_proj"
# mlx-lm reads these keys, and the theta, only as published configs have them, and has no window
# for these two families.
AS_MAKERS_WRITE = {
    "qwen3_moe": {"num_experts": 4, "head_dim": 16},
    "mistral": {"sliding_window": None},
    "gemma2": {"sliding_window": 256},
}
slow = pytest.mark.slow


def saved(folder, family, **changes):
    sizes = {"intermediate_size": 128, "moe_intermediate_size": 64}
    config = tiny.config_of(family).get_text_config()
    changes = {key: size for key, size in sizes.items() if hasattr(config, key)} | changes
    layers = 4 if family == "qwen3_5" else 2  # its fourth is the first with attention
    tiny.build(tiny.config_of(family, layers, **changes)).save_pretrained(folder)
    models.save_tokenizer(folder)
    return folder


def in_mlx_lm(folder):
    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    return np.array(model(mx.array(TOKENS)))


def assert_predicts(source, out, want):
    convert(source, out, planes=True, quiet=True)
    got = np.array(effort.load(out)[0](mx.array(TOKENS)))
    assert models.kl(want, got) < 0.004 < models.kl(want, got[:, ::-1].copy()) / 10


def quantized_by_mlx_lm(tmp_path, family, **options):
    folder = tmp_path / "mlx"
    config = saved(tmp_path / "plain", family) / "config.json"
    models.edit_json(config, rope_theta=tiny.THETA, **AS_MAKERS_WRITE.get(family, {}))
    mlx_lm.convert(str(tmp_path / "plain"), str(folder), quantize=True, **options)
    return folder


@pytest.mark.parametrize(
    ("family", "options", "name"),
    [
        ("mistral", {"quant_predicate": "mixed_3_6"}, "MLX 3-bit and 6-bit"),
        ("qwen3_moe", {"q_mode": "mxfp4"}, "MLX mxfp4"),
        pytest.param("mixtral", {"q_bits": 4}, "MLX 4-bit", marks=slow),
        pytest.param("qwen2", {"q_bits": 5, "q_group_size": 32}, "MLX 5-bit", marks=slow),
        pytest.param("llama", {"q_mode": "nvfp4"}, "MLX nvfp4", marks=slow),
        pytest.param("qwen3", {"q_mode": "mxfp8"}, "MLX mxfp8", marks=slow),
        pytest.param("gemma2", {"q_bits": 8}, "MLX 8-bit", marks=slow),
        pytest.param("gemma", {"q_bits": 2}, "MLX 2-bit", marks=slow),
        pytest.param("phi3", {"q_bits": 6}, "MLX 6-bit", marks=slow),
        pytest.param("qwen3_5", {"q_bits": 4}, "MLX 4-bit", marks=slow),
        pytest.param("deepseek_v3", {"q_bits": 4, "q_group_size": 32}, "MLX 4-bit", marks=slow),
    ],
)
def test_a_folder_from_mlx_lm_convert(tmp_path, out, family, options, name):
    folder = quantized_by_mlx_lm(tmp_path, family, **options)
    assert open_checkpoint(Folder(folder)).precision.name == name
    assert_predicts(folder, out, in_mlx_lm(folder))
    assert "quantization" not in (out / "config.json").read_text()


def test_gpt_oss_as_it_is_published(tmp_path, out):
    """Its down projections are square, as the real ones are, so only the values show a turn."""
    folder = saved(tmp_path / "oss", "gpt_oss", intermediate_size=64)

    def pack(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            weights = mx.array(tensors.pop(name).float().transpose(1, 2).numpy()) * 4
            codes, scales = (np.array(part) for part in mx.quantize(weights, mode="mxfp4"))
            tensors[f"{name}_blocks"] = torch.tensor(codes.view("u1").reshape(*scales.shape, 16))
            tensors[f"{name}_scales"] = torch.tensor(scales)

    models.edit_tensors(folder, pack)
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    published = {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    published["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": []}
    models.edit_json(folder / "config.json", drop=["rope_parameters"], **published)
    assert open_checkpoint(Folder(folder)).precision.name == "MXFP4"
    assert_predicts(folder, out, in_mlx_lm(folder))


def to_fp8(folder, settings, scale_name, block):
    """Returns the tensors that the folder now stands for."""
    meant = {}

    def change(tensors):
        meant.update(tensors)
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            weight = tensors[name].float()
            size = [step or length for step, length in zip(block, weight.shape, strict=True)]
            largest = torch.nn.functional.max_pool2d(weight.abs()[None], size, ceil_mode=True)[0]
            spread = torch.kron(largest / 448, torch.ones(size))[: len(weight), : weight.shape[1]]
            tensors[name] = (weight / spread).to(torch.float8_e4m3fn)
            tensors[name.replace("weight", scale_name)] = largest / 448
            if not all(block):
                tensors[name.replace("weight", "input_scale")] = torch.ones(1)
            meant[name] = tensors[name].float() * spread

    models.edit_tensors(folder, change)
    models.edit_json(folder / "config.json", quantization_config=settings)
    return meant


def test_fp8_blocks_as_qwen_and_deepseek_publish_them(tmp_path, out, monkeypatch):
    # Without a GPU transformers decodes the weights as it loads, and never uses accelerate.
    monkeypatch.setattr(quantizer_finegrained_fp8, "is_accelerate_available", lambda: True)
    folder = saved(tmp_path / "fp8", "qwen3")
    settings = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    to_fp8(folder, settings, "weight_scale_inv", (32, 32))
    assert_predicts(folder, out, models.logits_of(folder, TOKENS))


@pytest.mark.parametrize(
    ("settings", "block", "name"),
    [
        ({"quant_method": "fp8"}, (None, None), "FP8 by tensor"),
        ({"quant_method": "fbgemm_fp8"}, (1, None), "FP8 by row"),
        (
            {
                "quant_method": "compressed-tensors",
                "format": "float-quantized",
                "config_groups": {"group_0": {"weights": {"block_structure": [40, 48]}}},
            },
            (40, 48),
            "FP8 by block",
        ),
    ],
)
def test_fp8_under_other_names(source, settings, block, name):
    meant = to_fp8(source, settings, "weight_scale", block)
    checkpoint = open_checkpoint(Folder(source))
    assert checkpoint.precision.name == name and 8 < checkpoint.precision.bits <= 8.5
    for weight in checkpoint.weights.values():
        if "proj" in weight.source_name:
            np.testing.assert_array_equal(weight.read(), meant[weight.source_name].half())


def test_scales_in_another_shard_are_fetched_too(source):
    from safetensors.torch import load_file, save_file

    to_fp8(source, {"quant_method": "fp8"}, "weight_scale", (1, None))
    tensors = load_file(source / "model.safetensors")
    names = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    for name, scales in zip(names, (False, True), strict=True):
        save_file({k: t for k, t in tensors.items() if ("scale" in k) == scales}, source / name)
    (source / "model.safetensors").unlink()
    assert open_checkpoint(Folder(source)).weights["layers.0.attention.wq"].files == set(names)


def _packed(**changes):
    codes, scales = torch.zeros(96, 8, dtype=torch.uint32), torch.ones(96, 1)
    parts = {"weight": codes, "scales": scales, "biases": scales.clone()} | changes
    return {f"{UP}.{key}": tensor for key, tensor in parts.items() if tensor is not None}


_FP8 = {f"{UP}.weight": torch.ones(96, 64).to(torch.float8_e4m3fn)}
_MLX, _BLOCKS = {"bits": 4, "group_size": 64}, {"quant_method": "fp8", "weight_block_size": [8, 8]}
REFUSED = {
    "no biases": (_MLX, _packed(biases=None), "biases"),
    "short scales": (_MLX, _packed(scales=torch.ones(95, 1)), "scales"),
    "other group": (_MLX | {"group_size": 7}, _packed(), "group_size of 7"),
    "other bits": (_MLX | {"group_size": 32}, _packed(), "[96, 32]"),
    "not packed": (_MLX, _packed(weight=torch.ones(96, 64)), "no weight that MLX packed"),
    "no scale": (_BLOCKS, _FP8, "weight_scale"),
    "other blocks": (_BLOCKS, _FP8 | {f"{UP}.weight_scale_inv": torch.ones(6, 4)}, "[6, 4]"),
    "block size": (
        _BLOCKS | {"weight_block_size": [0, 8]},
        _FP8 | {f"{UP}.weight_scale": torch.ones(1)},
        "[0, 8]",
    ),
    "nan": (_BLOCKS, _FP8 | {f"{UP}.weight_scale": torch.tensor(float("nan"))}, "NaN"),
    "rotated": ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, {}, "TRANSF"),
    "int4": ({"quant_method": "compressed-tensors", "format": "pack-quantized"}, {}, "PACK-QUANT"),
    "bitsandbytes": ({"quant_method": "bitsandbytes"}, {}, "BITSANDBYTES"),
    "lone blocks": ({"quant_method": "mxfp4"}, {f"{UP}_blocks": torch.ones(2)}, "proj_scales"),
    "settings": ("fp8", {}, "JSON object"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused(capsys, source, out, case):
    settings, tensors, cause = REFUSED[case]
    models.edit_tensors(source, lambda found: found.update(tensors))
    models.edit_json(source / "config.json", quantization_config=settings)
    assert cause in refuses(capsys, "convert", "--model", source, "--out", out, "--planes")
