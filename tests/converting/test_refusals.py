"""What cannot be converted gets one line that names the cause, and no index."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests import models
from tests.converting.helpers import converted, refusal

UP = "model.layers.2.mlp.up_proj.weight"


def put(name, tensor):
    return lambda folder: models.edit_tensors(folder, lambda t: t.update({name: tensor}))


def drop(name):
    return lambda folder: models.edit_tensors(folder, lambda t: t.pop(name))


def configure(**changes):
    return lambda folder: models.edit_json(folder / "config.json", **changes)


def write(name, data):
    return lambda folder: (folder / name).write_bytes(data)


def only(*names):
    def change(folder):
        shutil.rmtree(folder)
        folder.mkdir()
        for name in names:
            (folder / name).write_text("{}")

    return change


def indexed(shard):
    def change(folder):
        (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
        weight_map = {UP: shard.format(parent=folder.parent)}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))

    return change


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
BEFORE_ANY_WORK = {
    "untied, no head": (drop("lm_head.weight"), ["lm_head.weight", "not tied"]),
    "missing tensor": (drop(UP), [UP]),
    "stray tensor": (put("score.weight", torch.ones(2)), ["no place", "score.weight"]),
    "stray bias": (put(UP.replace("weight", "bias"), torch.ones(96)), ["up_proj.bias"]),
    "escape in a name": (put("a\n\x1b[2J", torch.ones(2)), ["a\\n\\x1b"]),
    "missing shard": (indexed("model-00002-of-00002.safetensors"), ["00002-of-00002", "missing"]),
    "shard outside": (indexed("../outside.safetensors"), ["not in its folder"]),
    "absolute shard": (indexed("{parent}/outside.safetensors"), ["not in its folder"]),
    "lfs shard": (write("model.safetensors", LFS), ["git lfs pull"]),
    "lfs tokenizer": (write("tokenizer.model", LFS), ["git lfs pull"]),
    "short shard": (
        lambda folder: os.truncate(folder / "model.safetensors", 100_000),
        ["model.safetensors", "cut short"],
    ),
    "empty shard": (write("model.safetensors", b""), ["model.safetensors", "cut short"]),
    "huge header": (write("model.safetensors", b"\xff" * 99), ["limit"]),
    "awq": (configure(quantization_config={"quant_method": "awq"}), ["AWQ", "full-precision"]),
    "gptq by name": (configure(quantization_config={"quant_method": "gptq", "bits": 4}), ["GPTQ"]),
    "gptq": (put(UP.replace("weight", "qweight"), torch.ones(2).int()), ["full-precision"]),
    "fp8": (put(UP, torch.ones(96, 64).to(torch.float8_e4m3fn)), [UP, "full-precision"]),
    "unmerged lora": (put(UP.replace("weight", "lora_A.weight"), torch.ones(2, 64)), ["merge"]),
    "bidirectional": (configure(is_causal=False), ["is_causal"]),
    "by layer": (configure(per_layer_config={"1": {"rms_norm_eps": 0.1}}), ["per_layer_config"]),
    "mlx-lm's rope order": (configure(rope_traditional=True), ["rope_traditional"]),
    "other layer type": (configure(layer_types=["chunked_attention"] * 3), ["chunked_attention"]),
    "two window sizes": (configure(sliding_window=[8, None, 16]), ["sliding_window", "one size"]),
    "rope type": (
        configure(rope_scaling={"rope_type": ["yarn"], "rope_theta": 1e4}),
        ["rope_type"],
    ),
    "rope factor": (
        configure(rope_parameters={"type": "linear", "factor": "2"}),
        ["factor", "'2'"],
    ),
    "rope list": (configure(rope_parameters=["yarn"]), ["rope_parameters", "JSON object"]),
    "lost theta": (configure(rope_scaling={"type": "linear", "factor": 2}), ["rope_theta"]),
    "weights elsewhere": (configure(transformers_weights="../x.safetensors"), ["../x.safetensors"]),
    "lora": (only("adapter_config.json", "adapter_model.safetensors"), ["LoRA", "merge"]),
    "gguf": (only("tiny.gguf"), ["tiny.gguf", "cut short"]),
    "npz": (only("weights.npz", "config.json"), ["weights.npz", "safetensors"]),
    "empty": (only(), ["no checkpoint"]),
    "no config": (lambda folder: (folder / "config.json").unlink(), ["no config.json"]),
    "broken config": (write("config.json", b'{"a": 1,}'), ["config.json", "JSON"]),
    "other family": (configure(model_type="gpt9"), ["gpt9", "not supported"]),
    "other activation": (configure(hidden_act="gelu"), ["gelu"]),
    "fewer layers": (configure(num_hidden_layers=2), ["2 layers", "has 3"]),
    "more layers": (configure(num_hidden_layers=5), ["5 layers", "has 3"]),
    "other shape": (configure(intermediate_size=128), ["[96, 64]", "[128, 64]"]),
    "endless layers": (configure(num_hidden_layers=10**12), ["num_hidden_layers", "1024"]),
    "endless experts": (configure(model_type="mixtral", num_local_experts=10**9), ["256"]),
    "utf-16 tokenizer": (write("tokenizer_config.json", "{}".encode("utf-16")), ["UTF-8"]),
}


@pytest.mark.parametrize("case", BEFORE_ANY_WORK)
def test_refused_before_any_work(capsys, source, out, case):
    change, causes = BEFORE_ANY_WORK[case]
    change(source)
    message = refusal(capsys, source, out)
    assert all(cause in message for cause in causes), message
    assert not out.exists()


@pytest.mark.parametrize("name", [UP, "model.embed_tokens.weight", "model.norm.weight"])
@pytest.mark.parametrize("value", [float("nan"), -65536.0])
def test_a_value_that_fp16_cannot_hold(capsys, source, out, name, value):
    models.edit_tensors(source, lambda tensors: tensors[name].view(-1)[-1].fill_(value))
    assert name in refusal(capsys, source, out)
    assert not list(out.glob(".*"))


def test_a_shape_that_the_format_cannot_hold(capsys, tmp_path, out):
    source = models.save(tmp_path / "odd", intermediate_size=72)
    message = refusal(capsys, source, out, "--fp16")
    assert "model.layers.0.mlp.gate_proj.weight is 72 x 64" in message
    assert converted(source, out)


@pytest.mark.parametrize("fused", [False, True])
def test_transposed_experts(capsys, tmp_path, out, fused):
    source = models.save(tmp_path / "m", "mixtral", saving={"save_original_format": not fused})
    name = "mlp.experts.down_proj" if fused else "block_sparse_moe.experts.3.w2.weight"
    name = f"model.layers.1.{name}"
    models.edit_tensors(source, lambda t: t.update({name: t[name].transpose(-1, -2)}))
    message = refusal(capsys, source, out)
    assert name in message and "transposed" in message


def test_a_pickle_never_runs(capsys, source, out, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    tensors = load_file(source / "model.safetensors")
    torch.save(tensors | {"x": Payload()}, source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    assert "could run code" in refusal(capsys, source, out)
    assert not (tmp_path / "ran").exists()
    os.truncate(source / "pytorch_model.bin", 5000)
    assert "cut short" in refusal(capsys, source, out)


def test_too_little_disk(capsys, source, out, monkeypatch):
    usage = shutil.disk_usage(source)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=12_000))
    message = refusal(capsys, source, out)
    assert "kB is needed" in message and "12.0 kB is free" in message
    assert not out.exists()
