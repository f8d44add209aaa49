"""Each kind of quantized tensor reads as what its own library makes of it, rounded to fp16."""

import gguf
import mlx.core as mx
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from effort.backends.cpu.unpacking import codebooks, ggml
from effort.checkpoint.gguf.header import TensorInfo
from effort.checkpoint.gguf.tensors import tensor_of
from effort.checkpoint.quantized import fp8, mlx_folder, mxfp4, tensor
from effort.io.arrays import U8, Spec
from effort.io.tensorfile import Stored, read_header


@pytest.fixture(autouse=True)
def short_bands(monkeypatch):
    monkeypatch.setattr(tensor, "_BAND", 1800)


def assert_reads_as(quantized, want):
    """Whole, some of its rows, and cut inside rows. Where fp16 overflows both must."""
    with np.errstate(over="ignore"):
        want = np.asarray(want).astype(np.float16)
    finite = np.isfinite(want)
    got = quantized.read()
    assert finite.mean() > 0.3 and want[finite].any()
    np.testing.assert_array_equal(np.isfinite(got), finite)
    np.testing.assert_array_equal(got[finite], want[finite])
    np.testing.assert_array_equal(quantized.rows(1, 3).read(), got[1:3])
    narrow = quantized.reshaped((want.size // 2, 2)).rows(3, 1000).read()
    np.testing.assert_array_equal(narrow, got.reshape(-1, 2)[3:1000])


@pytest.mark.parametrize("name", [*ggml.TYPES, *codebooks.TYPES])
def test_ggml_blocks(tmp_path, name):
    kind, path = gguf.GGMLQuantizationType[name], tmp_path / "blocks"
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (40 * 512 // values, size), np.uint8)
    if name == "MXFP4":
        blocks[:, 0] = blocks[:, 0] // 8 + 110
    blocks.tofile(path)
    info = TensorInfo(kind, (40, 512), Stored(path, 0, Spec(U8, blocks.shape)))
    with np.errstate(all="ignore"):
        want = gguf.dequantize(blocks, kind).reshape(info.shape)
    assert_reads_as(tensor_of("x", info), want)


def test_a_type_that_only_the_library_knows(tmp_path, monkeypatch):
    monkeypatch.delitem(ggml.TYPES, "Q4_K")
    test_ggml_blocks(tmp_path, "Q4_K")


@pytest.mark.parametrize(
    ("mode", "bits", "group"),
    [
        *[("affine", bits, group) for bits, group in [(2, 128), (3, 32), (4, 64), (5, 64)]],
        *[("affine", 6, 32), ("affine", 8, 32), ("mxfp4", 4, 32), ("nvfp4", 4, 16)],
        ("mxfp8", 8, 32),
    ],
)
def test_mlx_modes(tmp_path, mode, bits, group):
    weights = mx.random.normal((3, 10, 256), key=mx.random.key(0)).astype(mx.bfloat16)
    parts = mx.quantize(weights, group, bits, mode=mode)
    named = dict(zip(("m.weight", "m.scales", "m.biases"), parts, strict=False))
    mx.save_safetensors(tmp_path / "m.safetensors", named)
    tensors = read_header(tmp_path / "m.safetensors").tensors
    found = mlx_folder.take(tensors, {"group_size": 64, "m": {"group_size": group}})
    assert not tensors
    wide = [part.astype(mx.float32) if part.dtype == mx.bfloat16 else part for part in parts]
    want = mx.dequantize(*wide, group_size=group, bits=bits, mode=mode, dtype=mx.float32)
    assert_reads_as(found["m.weight"], want)


def test_nvfp4_with_a_scale_for_each_expert(tmp_path):
    weights = (
        mx.random.normal((3, 8, 64), key=mx.random.key(0)) * mx.array([1, 9, 0.1])[:, None, None]
    )
    largest = mx.abs(weights).max(axis=(1, 2))
    parts = [
        mx.quantize(w, mode="nvfp4", global_scale=g) for w, g in zip(weights, largest, strict=True)
    ]
    codes, scales = (mx.stack(list(each)) for each in zip(*parts, strict=True))
    named = {"m.weight": codes, "m.scales": scales, "m.global_scale": largest}
    mx.save_safetensors(tmp_path / "m.safetensors", named)
    found = mlx_folder.take(read_header(tmp_path / "m.safetensors").tensors, {})
    want = [
        mx.dequantize(*part, mode="nvfp4", global_scale=scale, dtype=mx.float32)
        for part, scale in zip(parts, largest, strict=True)
    ]
    np.testing.assert_allclose(found["m.weight"].read(), np.array(want), rtol=2**-10)


def stored(tmp_path, tensors):
    save_file(tensors, tmp_path / "m.safetensors")
    return read_header(tmp_path / "m.safetensors").tensors


@pytest.mark.parametrize("kind", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize(
    ("shape", "scales", "block"),
    [
        ((50, 72), (), (50, 72)),
        ((50, 72), (50, 1), (1, 72)),
        ((50, 72), (4, 3), (16, 32)),  # the last blocks are partial
        ((3, 20, 64), (3, 2, 2), (16, 32)),
        ((3, 20, 64), (3, 1, 1), (20, 64)),
    ],
)
def test_fp8(tmp_path, kind, shape, scales, block):
    torch.manual_seed(0)
    codes = torch.randint(0, 256, shape, dtype=torch.uint8).view(kind)
    scale = torch.rand(scales) / 7
    tensors = stored(tmp_path, {"m.weight": codes, "m.weight_scale_inv": scale})
    found = fp8.take(tensors, {"weight_block_size": [16, 32]})
    spread = torch.atleast_2d(scale).repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    assert_reads_as(found["m.weight"], codes.float() * spread[..., : shape[-2], : shape[-1]])


def test_mxfp4_experts(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    blocks = torch.randint(0, 256, (3, 20, 2, 16), dtype=torch.uint8)
    scales = torch.randint(110, 135, (3, 20, 2), dtype=torch.uint8)
    found = mxfp4.take(stored(tmp_path, {"up_blocks": blocks, "up_scales": scales}), {})
    want = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    assert_reads_as(found["up.weight"], want.transpose(1, 2))
