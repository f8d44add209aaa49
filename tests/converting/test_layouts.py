"""The same weights give the same bytes, whichever way they were saved."""

import codecs
import json
import shutil
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from effort import reference, store
from effort.checkpoint import open_checkpoint
from effort.convert import convert
from effort.families import config as configs
from effort.families.config import FULL, SLIDING
from effort.families.rope import TRAINED
from effort.io.folders import Folder
from effort.pipeline import plan, spool
from effort.runtime.loading import load_buckets
from effort.runtime.model import dense
from tests import models
from tests.cases import assert_same_bytes
from tests.converting.helpers import converted, index, stored
from tests.running import run, succeeds

MISTRALS_NAMES = {
    "model.": "", "embed_tokens": "tok_embeddings", "lm_head": "output",
    "input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm",
    "self_attn.": "attention.w", "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2", "mlp.up_proj": "feed_forward.w3", "_proj": "",
    "block_sparse_moe": "feed_forward",
}  # fmt: skip


def in_mistrals_layout(source, folder, filename="consolidated.safetensors", **params):
    tensors = {}
    for name, tensor in load_file(source / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # rope pairs neighbours there, halves here
            tensor = tensor.view(-1, 2, 8, 64).transpose(1, 2).reshape(-1, 64)
        for theirs, ours in MISTRALS_NAMES.items():
            name = name.replace(theirs, ours)
        tensors[name] = tensor
    folder.mkdir(exist_ok=True)
    (save_file if filename.endswith("safetensors") else torch.save)(tensors, folder / filename)
    layers = json.loads((source / "config.json").read_text())["num_hidden_layers"]
    params |= {"dim": 64, "hidden_dim": 96, "n_layers": layers, "n_heads": 4, "n_kv_heads": 2}
    (folder / "params.json").write_text(json.dumps(params | {"norm_eps": 1e-5, "vocab_size": 320}))
    return folder


@pytest.fixture(scope="module")
def clean(saved_mistral, tmp_path_factory):
    out = tmp_path_factory.mktemp("clean")
    convert(saved_mistral, out, q8=True, quiet=True)
    return out


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_shards_that_split_a_layer_in_any_float_type(clean, tmp_path, out, dtype):
    models.build(num_hidden_layers=3).to(dtype).save_pretrained(tmp_path, max_shard_size="30KB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 5
    assert_same_bytes(converted(tmp_path, out), stored(clean))


@pytest.mark.parametrize("filename", ["consolidated.safetensors", "consolidated.00.pth"])
def test_mistrals_own_layout(clean, source, tmp_path, out, filename):
    own = in_mistrals_layout(source, tmp_path / "own", filename)
    assert_same_bytes(converted(own, out), stored(clean))
    config = index(out)["metadata"]["config"]
    assert (config["rope_theta"], config["sliding_window"]) == (1e4, None)


def test_hugging_face_shards_win_over_consolidated(clean, source, out):
    in_mistrals_layout(source, source)
    (source / "consolidated.safetensors").write_bytes(b"never opened")
    assert_same_bytes(converted(source, out), stored(clean))


def test_pickles(clean, source, out):
    tensors = load_file(source / "model.safetensors")
    tensors["lm_head.weight"] = tensors["lm_head.weight"].T.contiguous().T  # a strided view
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    names = sorted(tensors)
    shards = {f"pytorch_model-0000{n + 1}-of-00002.bin": names[n::2] for n in range(2)}
    for shard, held in shards.items():
        torch.save({name: tensors[name] for name in held}, source / shard)
    weight_map = {name: shard for shard, held in shards.items() for name in held}
    (source / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (source / "model.safetensors").unlink()
    assert_same_bytes(converted(source, out), stored(clean))


def stack_as_mlx_lm_does(tensors):
    for name in [name for name in tensors if ".mlp." in name]:
        tensor, (layer, _, rest) = tensors.pop(name), name.partition(".mlp.")
        parts = {rest: tensor}
        if rest.startswith("experts."):
            roles = ["gate", "up"] if "gate_up" in rest else ["down"]
            names = [f"switch_mlp.{role}_proj.weight" for role in roles]
            parts = dict(zip(names, tensor.chunk(len(roles), 1), strict=True))
        tensors.update({f"{layer}.block_sparse_moe.{n}": t.clone() for n, t in parts.items()})


def renamed(change):
    def rename(tensors):
        for name in list(tensors):
            tensors[change(name)] = tensors.pop(name)

    return lambda folder: models.edit_tensors(folder, rename)


def in_fp64_with_buffers(folder):
    extra = {"model.position_ids": torch.arange(9)[None], "model.norm._extra_state": torch.ones(1)}
    models.edit_tensors(folder, lambda t: t.update({n: t[n].double() for n in t} | extra))


def named_in_the_config(folder):
    (folder / "model.safetensors").rename(folder / "best [1].safetensors")
    (folder / "model.safetensors").write_text("never opened")
    models.edit_json(folder / "config.json", transformers_weights="best [1].safetensors")


def twice(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({"lm_head.weight": tensors["lm_head.weight"]}, folder / SECOND)
    (folder / "model.safetensors").rename(folder / SECOND.replace("00002-of", "00001-of"))


def as_an_old_pickle(folder):
    tensors = load_file(folder / "model.safetensors")
    torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    (folder / "model.safetensors").unlink()


SECOND = "model-00002-of-00002.safetensors"
WAYS_TO_STORE = {
    "compiled": renamed(lambda name: f"_orig_mod.{name}"),
    "compiled and distributed": renamed(lambda name: f"module._orig_mod.{name}"),
    "each block wrapped": renamed(lambda n: n.replace(".mlp.", "._checkpoint_wrapped_module.mlp.")),
    "merged by peft": renamed(lambda n: f"base_model.model.{n}".replace("j.", "j.base_layer.")),
    "a wrapper of any name": renamed(lambda name: f"student.net.{name}"),
    "the prefix twice": renamed(lambda name: f"model.{name}"),
    "no prefix": renamed(lambda name: name.removeprefix("model.")),
    "fp64": in_fp64_with_buffers,
    "named in the config": named_in_the_config,
    "in two shards": twice,
    "an old pickle": as_an_old_pickle,
}


@pytest.mark.parametrize("way", WAYS_TO_STORE)
def test_other_ways_to_store_the_same_tensors(clean, source, out, way):
    WAYS_TO_STORE[way](source)
    assert_same_bytes(converted(source, out), stored(clean))


@pytest.mark.parametrize(
    "params, settings",
    [
        ({"sliding_window": [None, 6]}, {"sliding_window": 6, "layer_types": [FULL, SLIDING] * 2}),
        (
            {
                "yarn": {"factor": 4, TRAINED: 8, "beta": 32, "alpha": 1, "apply_scale": False},
                "llama_4_scaling": {"beta": 0.5, TRAINED: 8},
            },
            {
                "rope_parameters": {"rope_type": "yarn", "factor": 4.0, TRAINED: 8, "mscale": 1.0}
                | {"mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5, "rope_theta": 5e4}
            },
        ),
    ],
)
def test_ministrals_in_mistrals_layout_and_in_a_wrapper(tmp_path, params, settings):
    family = "ministral3" if "yarn" in params else "ministral"
    settings = settings | {"num_hidden_layers": 4, "rms_norm_eps": 1e-5}
    source = models.save(tmp_path / "hf", family, tokenizer=False, **settings)
    tokens = np.arange(3, 33)[None]
    want = models.logits_of(source, tokens)
    own = in_mistrals_layout(source, tmp_path / "own", rope_theta=5e4, **params)
    text = json.loads((source / "config.json").read_text())
    wrapper = {"model_type": "mistral3", "text_config": text}
    (source / "config.json").write_text(json.dumps(wrapper))
    renamed(lambda name: f"language_model.{name}")(source)
    for folder in (own, source):
        for path in convert(folder, folder / "out", fp16=True, q8=True, planes=True, quiet=True):
            model = load_buckets(store.open_store(path), None, "auto")
            assert models.kl(want, np.array(model(mx.array(tokens)))) < 0.02
        exact = dense.unchanged(open_checkpoint(Folder(folder)))
        assert models.kl(want, np.array(exact(mx.array(tokens)))) < 1e-6


def test_every_mixtral_layout_has_each_expert_as_transformers_loads_it(tmp_path):
    by_expert = models.save(tmp_path / "a", "mixtral")
    fused = models.save(tmp_path / "b", "mixtral", saving={"save_original_format": False})
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(fused / "model.safetensors")
    moe = {"num_experts": 4, "num_experts_per_tok": 2}
    own = in_mistrals_layout(by_expert, tmp_path / "c", moe=moe)
    tensors = converted(by_expert, tmp_path / "a.out")
    assert_same_bytes(converted(fused, tmp_path / "b.out"), tensors)
    assert_same_bytes(converted(own, tmp_path / "c.out"), tensors)
    models.edit_tensors(fused, stack_as_mlx_lm_does)
    assert_same_bytes(converted(fused, tmp_path / "d.out"), tensors)
    assert index(tmp_path / "c.out")["metadata"]["config"]["rope_theta"] == 1e6

    loaded = transformers.AutoModelForCausalLM.from_pretrained(by_expert, dtype=torch.float32)
    for number, layer in enumerate(loaded.requires_grad_(False).model.layers):
        name = f"layers.{number}.feed_forward"
        assert np.array_equal(tensors[f"{name}.gate"], layer.mlp.gate.weight.half())
        for expert in range(4):
            gate, up = layer.mlp.experts.gate_up_proj[expert].chunk(2)
            for w, want in (("w1", gate), ("w2", layer.mlp.experts.down_proj[expert]), ("w3", up)):
                prefix = f"{name}.experts.{expert}.{w}."
                parts = {n.removeprefix(prefix): t for n, t in tensors.items() if prefix in n}
                assert np.linalg.norm(reference.decode(parts) - want.numpy()) < 0.03 * want.norm()


@pytest.mark.parametrize("original", [True, False])
def test_a_multimodal_wrapper_gives_its_language_model(capsys, clean, tmp_path, out, original):
    text = models.build(num_hidden_layers=3)
    vision = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8, "image_size": 28}
    config = transformers.Mistral3Config(
        text_config=text.config.to_dict(), vision_config=vision, tie_word_embeddings=False
    )
    wrapper = transformers.Mistral3ForConditionalGeneration(config).to(torch.bfloat16)
    wrapper.model.language_model, wrapper.lm_head = text.model, text.lm_head
    wrapper.save_pretrained(tmp_path / "wrapped", save_original_format=original)
    models.edit_json(
        tmp_path / "wrapped/config.json", drop=["tie_word_embeddings"]
    )  # as on the Hub
    said = succeeds(capsys, "convert", "--model", tmp_path / "wrapped", "--out", out, "--q8")
    assert "left out the vision parts: multi_modal_projector, vision_tower" in said
    assert_same_bytes(stored(out), stored(clean))


def test_a_head_that_waits_on_disk_has_the_same_bytes(source, tmp_path, monkeypatch):
    convert(source, tmp_path / "a", planes=True, quiet=True)
    monkeypatch.setattr(plan, "PIECE_BYTES", 100 * 2 * 64)  # bands that cut through buckets
    monkeypatch.setattr(spool, "MOST_IN_MEMORY", 0)
    monkeypatch.setattr(spool, "PIECE_BYTES", 1000)
    convert(source, tmp_path / "b", planes=True, quiet=True)
    assert_same_bytes(stored(tmp_path / "b", "Planes"), stored(tmp_path / "a", "Planes"))


def test_tied_heads(tmp_path):
    tied = models.save(tmp_path / "tied", "llama", tie_word_embeddings=True)
    without = converted(tied, tmp_path / "a")
    assert "output.core" not in without
    embeddings = load_file(tied / "model.safetensors")["model.embed_tokens.weight"].clone()
    models.edit_tensors(tied, lambda t: t.update({"lm_head.weight": embeddings}))
    assert_same_bytes(converted(tied, tmp_path / "b"), without)

    models.edit_tensors(tied, lambda t: t.update({"lm_head.weight": embeddings.float()}))
    assert_same_bytes(converted(tied, tmp_path / "d"), without)
    models.edit_tensors(tied, lambda t: t.pop("model.embed_tokens.weight"))
    assert_same_bytes(converted(tied, tmp_path / "e"), without)

    late = embeddings.clone()
    late[-1, -1] += 1
    both = {"lm_head.weight": late, "model.embed_tokens.weight": embeddings}
    models.edit_tensors(tied, lambda t: t.update(both))
    head = transformers.AutoModelForCausalLM.from_pretrained(tied).lm_head.weight.detach()
    assert np.array_equal(converted(tied, tmp_path / "c")["output.core"], head.half())


@pytest.mark.parametrize("rows", [261, 400])
def test_odd_head_size_no_window_key_and_any_count_of_embedding_rows(tmp_path, out, rows):
    source = models.save(tmp_path / "odd", head_dim=24, vocab_size=rows)
    models.edit_json(source / "config.json", drop=["sliding_window"])
    tensors = converted(source, out)
    assert tensors["layers.0.attention.wq.buckets"].shape == (8 * 64, 4 * 24 // 8)
    assert tensors["tok_embeddings.core"].shape == (rows, 64)


@pytest.mark.parametrize("name", ["tekken.json", "tokenizer.model", None])
def test_a_lone_tokenizer_file_is_carried_and_none_is_a_warning(capsys, source, out, name):
    for path in source.glob("tokenizer*"):
        path.unlink()
    if name:
        (source / name).write_bytes(b'{"any": "content"}')
    result = run(capsys, "convert", "--model", source, "--out", out)
    assert result.code == 0
    assert ("no tokenizer" in result.err) == (name is None)
    assert name is None or (out / name).read_bytes() == (source / name).read_bytes()


def test_a_folder_as_people_leave_it(clean, saved_mistral, source, tmp_path, out):
    (parent := tmp_path / "my [model] *é 模型 $(x)'").mkdir()
    folder = source.rename(parent / saved_mistral.name)  # the index records this name
    for name in (".DS_Store", "._model.safetensors", "Thumbs.db", "desktop.ini", "config.json~"):
        (folder / name).write_bytes(b"\0\5\26\7")
    shutil.copy(folder / "model.safetensors", folder / "model copy.safetensors")
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    convert(folder, out / "[x] é", q8=True, quiet=True)
    assert models.snapshot(out / "[x] é") == models.snapshot(clean)


def test_a_config_that_the_first_release_recorded_is_complete():
    recorded = index(Path(__file__).parent.parent / "samples/v1")["metadata"]["config"]
    assert configs.complete(recorded, "config") == recorded


@pytest.mark.parametrize("family", configs.FAMILIES)
@pytest.mark.parametrize(
    "given",
    [
        {},
        {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_parameters": {"rope_theta": 7e4, "rope_type": "default"}, "hidden_size": 2048},
        {"use_sliding_window": True, "sliding_window": 99, "num_key_value_heads": 4},
    ],
)
def test_defaults_are_those_of_transformers(family, given):
    ours = configs.complete({"model_type": family, **given}, "config")
    assert configs.complete(ours, "config") == ours
    theirs = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(given)))
    again = type(theirs).from_dict(json.loads(json.dumps(ours)))
    for key, value in theirs.to_diff_dict().items():
        if key != "transformers_version" and (key, value) != ("head_dim", None):
            assert ours[key] == getattr(again, key) == value, key
    assert ours["rope_theta"] == theirs.rope_parameters["rope_theta"]
