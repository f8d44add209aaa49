"""A GGUF file that is damaged, or asks for what effort cannot do, gets a one-line refusal."""

import contextlib
import os
import shutil
import tracemalloc

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from effort.checkpoint import open_checkpoint
from effort.convert import convert
from effort.errors import EffortError
from effort.io import sources
from tests import models
from tests.converting.helpers import refusal
from tests.sources.gguf_files import rewritten
from tests.sources.make_samples import SAMPLES

LLAMA = SAMPLES / "llama3.gguf"
DATA = LLAMA.read_bytes()
UP = "blk.0.ffn_up.weight"
UNLIKE_LLAMA = "mixtral", "gemma3", "gemma4_moe", "qwen3_5", "gpt_oss"
HUGE = (2**62).to_bytes(8, "little")


def put(data, after=b"", skip=0):
    """The sample, overwritten `skip` bytes past a text in its header."""
    at = DATA.index(after) + len(after) + skip
    return DATA[:at] + data + DATA[at + len(data) :]


DAMAGED = {
    "empty": (b"", "cut short"),
    "a web page": (b"<!DOCTYPE html>" * 9, "not a GGUF file"),
    "a pointer": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "cut in the header": (DATA[:3000], "ends inside its header"),
    "cut in the data": (DATA[:-40], "cut short"),
    "version": (put(b"\x09", b"GGUF"), "version 9"),
    "big-endian": (put(b"\0\0\0\3", b"GGUF"), "big-endian"),
    "tensor count": (put(HUGE, skip=8), "damaged"),
    "key count": (put(HUGE, skip=16), "damaged"),
    "length of a key": (put(HUGE, skip=24), "past the limit"),
    "count of tokens": (put(HUGE, b"tokenizer.ggml.tokens", 8), "texts"),
    "count of numbers": (put(HUGE, b"tokenizer.ggml.token_type", 8), "past the limit"),
    "nested arrays": (put(b"\x09", b"tokenizer.ggml.tokens", 4), "unsupported type 9"),
    "axes": (put(b"\xff", UP.encode()), "255 axes"),
    "shape": (put(HUGE, UP.encode(), 12), "damaged"),
    "type": (put(b"\xee", UP.encode(), 20), "GGML type 238"),
    "offset": (put(HUGE, UP.encode(), 24), "does not start where"),
}


@pytest.mark.parametrize("case", DAMAGED)
def test_a_damaged_header(capsys, tmp_path, out, case):
    data, cause = DAMAGED[case]
    (tmp_path / "m.gguf").write_bytes(data)
    assert cause in refusal(capsys, tmp_path / "m.gguf", out)
    assert not out.exists()


def test_an_oversized_header_is_not_read(capsys, tmp_path, out):
    with (tmp_path / "m.gguf").open("wb") as file:
        file.write(put((1 << 30).to_bytes(8, "little"), skip=24))
        file.truncate(1 << 31)
    refusal(capsys, tmp_path / "m.gguf", out)  # so that imports are not counted
    tracemalloc.start()
    message = refusal(capsys, tmp_path / "m.gguf", out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "past the limit" in message and peak < 5e6


def added(name):
    return lambda tensors: tensors.update({name: (np.ones(32, np.float32), Type.F32)})


REFUSED = {
    "architecture": (
        {"general.architecture": "rwkv7"},
        None,
        "rwkv7 is not supported",
    ),
    "adapter": ({"general.type": "adapter"}, None, "merged"),
    "unknown key": ({"llama.attention.clamp_kqv": 8.0}, None, "clamp_kqv"),
    "a shared expert": ({"llama.expert_shared_feed_forward_length": 32}, None, "expert_shared"),
    "rotated weights": ({"prism.hadamard.version": 1}, None, "rotated weights"),
    "lower case": ({"tokenizer.ggml.normalizer.lowercase": True}, None, "lowercase"),
    "missing key": ({"llama.block_count": None}, None, "no llama.block_count"),
    "layers": ({"llama.block_count": 2**30}, None, "limit"),
    "layer count": ({"llama.block_count": 3}, None, "layers"),
    "heads": ({"llama.attention.head_count": 0}, None, "head_count"),
    "text for a number": ({"llama.embedding_length": "32"}, None, "whole number"),
    "partial rope": ({"llama.rope.dimension_count": 8}, None, "dimension_count"),
    "pre-tokenizer": ({"tokenizer.ggml.pre": "other"}, None, "tokenizer.ggml.pre"),
    "tokenizer": ({"tokenizer.ggml.model": "bert"}, None, "bert"),
    "stop token": ({"tokenizer.ggml.eos_token_id": 9999}, None, "eos_token_id"),
    "one part of two": ({"split.count": 2}, None, "part 1 of 2"),
    "missing tensor": ({}, lambda tensors: tensors.pop(UP), "up_proj"),
    "extra tensor": ({}, added("../../escape"), "no place for the tensor ../../escape"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_followed(capsys, tmp_path, out, case):
    keys, tensors, cause = REFUSED[case]
    assert cause in refusal(capsys, rewritten(LLAMA, tmp_path / "m.gguf", keys, tensors), out)


@pytest.mark.parametrize("name", ["qwen3_moe", "llama3"])
def test_keys_that_the_converter_copies_without_meaning(tmp_path, name):
    idle = {"expert_shared_feed_forward_length": 0, "attention.layer_norm_epsilon": 1e-5}
    prefix, sample = name.replace("_", "").removesuffix("3"), SAMPLES / f"{name}.gguf"
    file = rewritten(sample, tmp_path / "m.gguf", {f"{prefix}.{k}": v for k, v in idle.items()})
    assert (
        open_checkpoint(sources.locate(file)).config
        == open_checkpoint(sources.locate(sample)).config
    )


@pytest.mark.parametrize("container", ["gguf", "safetensors"])
def test_an_unfinished_download_of_full_length_is_named(capsys, tmp_path, container):
    if container == "gguf":
        source = file = shutil.copy(SAMPLES / "mixtral.gguf", tmp_path / "m.gguf")
    else:
        source, file = models.save(tmp_path), tmp_path / "model.safetensors"
    open_checkpoint(sources.locate(source)).fetched()
    assert "all zeros" not in capsys.readouterr().err
    size = file.stat().st_size
    os.truncate(file, size * 2 // 3), os.truncate(file, size)
    convert(source, tmp_path / "out", planes=True, quiet=True)
    (warning,) = (line for line in capsys.readouterr().err.splitlines() if "all zeros" in line)
    assert ("blk.1.attn_v.weight" if container == "gguf" else "1.self_attn.v_proj") in warning


def test_an_infinite_scale_names_its_tensor(tmp_path, out):
    def infinite(tensors):
        data = tensors[UP][0].copy()
        data[3, :2] = 0, 0x7C
        tensors[UP] = data, Type.Q8_0

    with pytest.raises(EffortError, match=f"{UP} holds a NaN, an infinity"):
        convert(rewritten(LLAMA, tmp_path / "m.gguf", tensors=infinite), out, planes=True)


def test_no_name_inside_becomes_a_path(tmp_path, monkeypatch):
    names = ["general.name", "general.basename", "tokenizer.chat_template.../../../escape"]
    (here := tmp_path / "a/b/c").mkdir(parents=True)
    monkeypatch.chdir(here)
    file = rewritten(LLAMA, here / "m.gguf", dict.fromkeys(names, "../../../escape"))
    (index,) = convert(file, planes=True, quiet=True)
    assert index.parent.resolve() == here / "models/m"
    assert not list(tmp_path.rglob("*escape*"))


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("llama3", 150),
        *(pytest.param(name, 500, marks=pytest.mark.slow) for name in UNLIKE_LLAMA),
    ],
)
def test_any_wrong_byte_in_a_header_is_read_or_refused(tmp_path, name, count):
    """Outside the vocabulary, which is most of the header and all alike."""
    data, file = (SAMPLES / f"{name}.gguf").read_bytes(), tmp_path / "m.gguf"
    reader, random = gguf.GGUFReader(SAMPLES / f"{name}.gguf"), np.random.default_rng(0)
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]
    sizes = [sum(part.nbytes for part in field.parts[:8]) for field in fields]
    opened = 0
    for number in random.integers(len(fields), size=count):
        wrong, size = bytearray(data), sizes[number]
        at = fields[number].offset + size - 1 - random.integers(min(size, 12))
        wrong[at] = random.choice([0, 1, 2, 0x7F, 0x80, 0xFF])
        file.write_bytes(wrong)
        with contextlib.suppress(EffortError):
            opened += bool(open_checkpoint(sources.locate(file)))
    assert 0 < opened < count
