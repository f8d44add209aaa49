"""An MLX folder's files, and the models that it refuses."""

import json
import tracemalloc

import mlx.core as mx
import numpy as np
import pytest
import torch
from safetensors import safe_open

from effort import EffortError
from effort.checkpoint import open_checkpoint
from effort.families import config as configs
from effort.io.sources import locate
from effort.writers import mlx_folder
from effort.writers.mlx_folder import MlxFolder
from effort.writers.mlx_graph import StockModel
from tests import models
from tests.families import defaults
from tests.writers import mlx_folders


def opened(source):
    return MlxFolder(open_checkpoint(locate(source)))


def test_creating_it_again_keeps_the_matrices_and_mends_the_rest(source, out):
    filled = mlx_folders.fill(source, out)
    before = models.snapshot(out)
    (out / "config.json").unlink()
    opened(source).create(out, mlx_folders.mixed_types(filled.container))
    assert models.snapshot(out) == before

    opened(source).create(out, {unit.name: "Q8G32" for unit in filled.container.units})
    assert not mx.load(str(out / "model.safetensors"))["lm_head.weight"].any()


def test_shards_hold_the_same_tensors_as_one_file(source, tmp_path, monkeypatch):
    whole = mx.load(str(mlx_folders.fill(source, tmp_path / "one").folder / "model.safetensors"))
    monkeypatch.setattr(mlx_folder, "SHARD_BYTES", 60_000)
    filled = mlx_folders.fill(source, tmp_path / "several")
    places = json.loads((filled.folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert places.keys() == whole.keys() and "model-00003-of-00003.safetensors" in places.values()
    for name, shard in places.items():
        assert mx.array_equal(mx.load(str(filled.folder / shard))[name], whole[name])
    size = sum(map(len, models.snapshot(filled.folder).values()))
    assert size <= filled.container.fixed_bytes + filled.packed_bytes
    with safe_open(filled.folder / shard, "numpy") as file:
        assert file.metadata() == {"format": "mlx"}


def test_a_large_dense_tensor_is_copied_in_chunks(source, out, monkeypatch):
    def enlarge(tensors):
        for name in ("lm_head.weight", "model.embed_tokens.weight"):
            tensors[name] = torch.ones(40_000, 48)

    models.save(source, hidden_size=48, num_hidden_layers=1)
    models.edit_tensors(source, enlarge)
    models.edit_json(source / "config.json", vocab_size=40_000)
    folder = opened(source)
    monkeypatch.setattr("effort.checkpoint.weights._PIECE_BYTES", 1 << 16)
    tracemalloc.start()
    folder.create(out, {unit.name: "Q4G32" for unit in folder.units})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    head = mx.load(str(out / "model.safetensors"))["lm_head.weight"]
    assert peak < 1_000_000 < head.nbytes and head.dtype == mx.bfloat16 and (head == 1).all()


def test_every_template_and_the_generation_settings_travel(source, out):
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    models.edit_json(source / "generation_config.json", temperature=0.3, eos_token_id=[2, 5])
    mlx_folders.fill(source, out)
    from mlx_lm.utils import load_tokenizer

    templates = load_tokenizer(out).chat_template
    assert templates["tool_use"] == "tools" and "m.role" in templates["default"]
    settings = json.loads((out / "generation_config.json").read_text())
    assert (settings["temperature"], settings["eos_token_id"]) == (0.3, [2, 5])


def test_a_nan_in_a_dense_tensor_is_named(source, out):
    models.edit_tensors(source, lambda tensors: tensors["model.norm.weight"].fill_(np.nan))
    with pytest.raises(EffortError, match=r"model\.norm\.weight holds a NaN"):
        mlx_folders.fill(source, out)


def stock_model(family, **changes):
    return StockModel(configs.complete(models.TINY | {"model_type": family} | changes, "it"), "it")


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("mixtral", {"rope_scaling": defaults.YARN}, "yarn rope"),
        ("llama", {"rope_traditional": True}, "rope"),
        ("qwen2", {"head_dim": 32}, "q_proj.weight of shape"),
        ("qwen3", {"attention_bias": True}, "no place for .*bias"),
    ],
)
def test_what_mlx_lm_would_get_wrong_is_refused(family, changes, cause):
    with pytest.raises(EffortError, match=f"{cause}.*--format buckets"):
        stock_model(family, **changes)


def test_a_window_that_mlx_lm_lacks_limits_the_context():
    model = stock_model("mistral", sliding_window=100)
    assert model.config["max_position_embeddings"] == 100 and "100 tokens" in model.notes[0]
    assert stock_model("mistral", sliding_window=256).notes == []


def test_a_rope_that_mlx_lm_only_approximates_gets_a_note():
    scaling = defaults.YARN | {"truncate": False, "original_max_position_embeddings": 64}
    assert "YaRN" in stock_model("llama", rope_scaling=scaling).notes[0]
