"""The Replit file, read back by a parser that knows only the format."""

import io
import json
import struct

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests import models
from tests.exchange.vocabularies import save_sentencepiece
from tests.running import refuses, succeeds


def parse(path):
    file = io.BytesIO(path.read_bytes())

    def integers(count):
        return [int.from_bytes(file.read(4), "little") for _ in range(count)]

    header, pieces, tensors = integers(7), [], {}
    for _ in range(header[1]):
        pieces.append((file.read(*integers(1)).decode(), *struct.unpack("<f", file.read(4))))
    while file.tell() < path.stat().st_size:
        rank, length, kind = integers(3)
        shape, name = integers(rank)[::-1], file.read(length).decode()
        dtype = np.dtype(["<f4", "<f2"][kind])
        data = file.read(int(np.prod(shape)) * dtype.itemsize)
        tensors[name] = np.frombuffer(data, dtype).reshape(shape)
    return header, pieces, tensors


@pytest.fixture
def mpt(tmp_path):
    folder = tmp_path / "mpt"
    folder.mkdir()
    tokenizer = save_sentencepiece(folder / "spiece.model", model_type="unigram")
    shapes = {
        "transformer.wte.weight": (len(tokenizer), 12),
        "transformer.blocks.0.ln_1.weight": (1, 12),
        "transformer.blocks.0.attn.Wqkv.weight": (36, 1, 12),
        "transformer.blocks.0.attn.slopes": (3, 5),
    }
    tensors = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    config = {"vocab_size": len(tokenizer), "max_seq_len": 99, "d_model": 12, "n_heads": 3}
    config |= {"n_layers": 1, "auto_map": {"AutoConfig": "trap.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "trap.py").write_text("raise SystemExit(9)")
    torch.save(tensors, folder / "pytorch_model.bin")
    return folder, tokenizer, tensors


@pytest.mark.parametrize(("dtype", "pickled"), [("f16", True), ("f32", False)])
def test_read_back(dtype, pickled, mpt, tmp_path, capsys):
    folder, tokenizer, tensors = mpt
    if not pickled:
        (folder / "pytorch_model.bin").unlink()
        save_file(tensors, folder / "model.safetensors")
    out = tmp_path / "replit.bin"
    succeeds(
        capsys,
        "export",
        "--model",
        folder,
        "--format",
        "ggml-replit",
        "--dtype",
        dtype,
        "--out",
        out,
    )
    header, pieces, found = parse(out)
    assert header == [0x7265706C, len(tokenizer), 99, 12, 3, 1, int(dtype == "f16")]
    assert pieces == [(tokenizer.id_to_piece(n), tokenizer.get_score(n)) for n in range(header[1])]
    assert found.keys() == tensors.keys()
    for name, tensor in tensors.items():
        half = dtype == "f16" and ("wte" in name or "Wqkv" in name)
        expected = tensor.squeeze().to(torch.float16 if half else torch.float32).numpy()
        np.testing.assert_array_equal(found[name], expected, strict=True)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"d_model": None}, "d_model"),
        ({"d_model": 16}, "wte.weight has shape"),
        ({"n_layers": 2}, "2 layers"),
        ({"vocab_size": 7}, "vocab_size is 7"),
    ],
)
def test_a_config_that_disagrees(changes, named, mpt, tmp_path, capsys):
    models.edit_json(mpt[0] / "config.json", **changes)
    flags = "--format", "ggml-replit", "--out", tmp_path / "replit.bin"
    assert named in refuses(capsys, "export", "--model", mpt[0], *flags)
