"""mlx-lm's tools on a loaded model: the examples of docs/mlx-lm.md, and LoRA adapters."""

import json
import re
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models import cache
from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters
from safetensors.numpy import load_file, save_file

import effort
from effort.convert import convert
from tests import models
from tests.running import succeeds

PAGE = (Path(__file__).parents[2] / "docs" / "mlx-lm.md").read_text()
GROWING = {"rope_theta": 1e4, "llama_4_scaling_beta": 2.0, "original_max_position_embeddings": 4}
TOKENS = mx.array([list(range(5, 45))])  # with two experts each, enough for mlx-lm to sort them


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def save_adapter(source, folder, layers=1, keys=None):
    """As mlx-lm's trainer leaves it. Returns the dense model's logits, without and with it."""
    model, _ = mlx_lm.load(str(source))
    model.set_dtype(mx.float32)
    before = np.array(model(TOKENS))
    settings = {"rank": 4, "scale": 3.0, "dropout": 0.5} | ({"keys": keys} if keys else {})
    mx.random.seed(0)
    model.freeze()
    linear_to_lora_layers(model, layers, settings)
    weights = {
        name: mx.random.normal(value.shape) * 0.08
        for name, value in tree_flatten(model.trainable_parameters())
    }
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    config = {"fine_tune_type": "lora", "num_layers": layers, "lora_parameters": settings}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"iters": 100}))
    model.load_weights(list(weights.items()), strict=False)
    return before, np.array(model.eval()(TOKENS))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The files that the page speaks of."""
    root = tmp_path_factory.mktemp("home")
    source = models.save(root / "source", "llama", head_dim=64)
    convert(source, root / "models" / "smol", planes=True, quiet=True)
    save_adapter(source, root / "adapters", layers=2)
    (root / "tasks").mkdir()
    (root / "tasks" / "animals.yaml").write_text(*blocks("yaml"))
    (root / "tasks" / "animals.jsonl").write_text(*blocks("json"))
    return root


def run_examples(home, monkeypatch, examples):
    monkeypatch.chdir(home)
    names = {}
    for example in examples:
        exec(example, names)
    return names


def test_the_examples(home, monkeypatch):
    found = run_examples(home, monkeypatch, blocks("python")[:-1])
    model, tokenizer, text = found["model"], found["tokenizer"], found["text"]
    assert len(text) > 5
    assert found["texts"] == [text, mlx_lm.generate(model, tokenizer, "A dog", max_tokens=12)]
    assert found["continued"] == text
    assert found["adapted"] != text and found["rounded"][0] == text[0]


def test_a_quantized_cache_gives_nearly_the_same_logits(home):
    model, _ = effort.load(home / "models" / "smol")
    held = [layer.to_quantized(64, 8) for layer in cache.make_prompt_cache(model)]
    model(TOKENS[:, :-1], held)
    assert 0 < distance(model(TOKENS[:, -1:], held), model(TOKENS)[:, -1:]) < 0.05


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mixtral", {"sliding_window": 4}),
        ("ministral3", {"rope_parameters": GROWING}),
        ("gemma2", {"sliding_window": 4}),
    ],
)
def test_a_prompt_in_a_batch_gets_its_own_reply(family, changes, tmp_path):
    source = models.save(tmp_path / "source", family, **changes)
    model, tokenizer = effort.load(convert(source, tmp_path / "out", planes=True, quiet=True)[0])
    prompts = [list(range(260, 271)), [300, 301]]
    replies = mlx_lm.batch_generate(model, tokenizer, prompts, max_tokens=6, return_token_ids=True)
    for prompt, reply in zip(prompts, replies.token_ids, strict=True):
        # A batch is rounded differently, which may tip a near tie.
        alone = np.array(model(mx.array([prompt + reply[:-1]])))[0, len(prompt) - 1 :]
        assert len(reply) == 6 and (alone.max(axis=1) - alone[range(6), reply]).max() < 0.02


def test_the_example_of_scoring(home, monkeypatch):
    for name, value in ("HF_DATASETS_OFFLINE", "1"), ("HF_DATASETS_CACHE", str(home / "cache")):
        monkeypatch.setenv(name, value)
    pytest.importorskip("lm_eval")
    first, *_, last = blocks("python")
    found = run_examples(home, monkeypatch, [first, last])
    model, encode = found["model"], found["tokenizer"].encode

    def likelihood(start, ending):
        tokens = mx.array([encode(f"{start} {ending}")])
        losses = nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])
        return -losses[0, len(encode(start)) - 1 :].sum().item()

    questions = [json.loads(line) for line in blocks("json")[0].splitlines()]
    scores = [[likelihood(q["start"], ending) for ending in q["endings"]] for q in questions]
    right = np.argmax(scores, axis=1) == [q["right"] for q in questions]
    assert found["results"]["animals"]["acc,none"] == right.mean()
    from lm_eval.api.instance import Instance

    request = Instance("loglikelihood", {}, (questions[0]["start"], " river bank"), 0)
    assert found["scored"].loglikelihood([request])[0][0] == pytest.approx(scores[0][1], rel=0.01)


def distance(found, expected):
    return np.linalg.norm(np.array(found) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("family", "changes", "keys", "planes"),
    [
        ("mixtral", {}, None, True),
        ("qwen2", {}, ["self_attn.v_proj", "lm_head"], False),
        ("llama", {"tie_word_embeddings": True}, ["mlp.up_proj", "model.embed_tokens"], True),
        ("phi3", {"pad_token_id": 0}, ["self_attn.qkv_proj", "lm_head"], True),
    ],
)
def test_an_adapter_does_what_it_does_in_mlx_lm(family, changes, keys, planes, tmp_path):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6 if keys is None else 1e4}}
    source = models.save(tmp_path / "source", family, **changes, **rope)
    models.edit_json(source / "config.json", rope_theta=rope["rope_parameters"]["rope_theta"])
    before, after = save_adapter(source, tmp_path / "adapter", keys=keys)
    (index,) = convert(source, tmp_path / "out", planes=planes, quiet=True)
    ours = effort.load(index, adapter_path=tmp_path / "adapter")[0](TOKENS)
    assert distance(ours, after) < 0.25 * distance(before, after)
    theirs = load_adapters(effort.load(index)[0], str(tmp_path / "adapter")).eval()(TOKENS)
    np.testing.assert_allclose(np.array(theirs), np.array(ours), atol=1e-4)


def test_generate_takes_an_adapter(home, capsys):
    model, tokenizer = effort.load(
        folder := home / "models" / "smol", adapter_path=home / "adapters"
    )
    flags = "generate", "--model", folder, "--prompt", "A dog", "--ignore-chat-template"
    flags += "--max-tokens", 8
    said = succeeds(capsys, *flags, "--adapter-path", home / "adapters")
    assert said == mlx_lm.generate(model, tokenizer, "A dog", max_tokens=8) + "\n"
    assert said != succeeds(capsys, *flags)


def test_training_and_fusing_are_refused(home):
    model, _ = effort.load(home / "models" / "smol", adapter_path=home / "adapters")
    with pytest.raises(effort.EffortError, match="no gradient"):
        model.train()
    model(TOKENS)
    with pytest.raises(effort.EffortError, match="no gradient"):
        nn.value_and_grad(model, lambda: model(TOKENS).sum())()
    with pytest.raises(effort.EffortError, match="into the source"):
        model.layers[0].mlp.up_proj.fuse()


A = "model.layers.0.mlp.up_proj.lora_a"


@pytest.mark.parametrize(
    ("config", "settings", "tensors", "named"),
    [
        ({"fine_tune_type": "dora"}, {}, {}, "'dora'"),
        ({"fine_tune_type": "full"}, {}, {}, "'full'"),
        ({"num_layers": 1}, {}, {}, r"layers\.0\..* absent in the layers"),
        ({"num_layers": "2"}, {}, {}, "num_layers"),
        ({}, {"alpha": 16}, {}, "'alpha'"),
        ({}, {"rank": 8}, {}, r"4.* in the file, and .*8"),
        ({}, {"scale": None}, {}, "scale"),
        ({}, {"keys": ["mlp.sideways"]}, {}, "mlp.sideways"),
        ({}, {"keys": ["input_layernorm"]}, {}, "RMSNorm"),
        ({}, {}, {"model.norm.weight": np.ones(64, np.float32)}, "model.norm.weight"),
        ({}, {}, {A: None}, f"{A} is absent in the file"),
        ({}, {}, {A: np.full((64, 4), np.nan, np.float32)}, f"{A} holds a NaN"),
    ],
)
def test_what_would_be_ignored_is_named(config, settings, tensors, named, home, tmp_path):
    saved = json.loads((home / "adapters" / "adapter_config.json").read_text()) | config
    saved["lora_parameters"] |= settings
    (tmp_path / "adapter_config.json").write_text(json.dumps(saved))
    weights = load_file(home / "adapters" / "adapters.safetensors") | tensors
    save_file(
        {n: w for n, w in weights.items() if w is not None}, tmp_path / "adapters.safetensors"
    )
    with pytest.raises(effort.EffortError, match=named):
        effort.load(home / "models" / "smol", adapter_path=tmp_path)


def test_a_folder_that_is_not_mlx_lms_is_named(tmp_path):
    with pytest.raises(effort.EffortError, match=r"no adapter_config\.json"):
        effort.load(tmp_path, adapter_path=tmp_path)
    (tmp_path / "adapter_model.safetensors").touch()
    with pytest.raises(effort.EffortError, match="PEFT"):
        effort.load(tmp_path, adapter_path=tmp_path)
