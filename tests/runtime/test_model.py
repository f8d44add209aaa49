"""`effort.load`, against transformers and with the dial turned."""

import codecs
import shutil

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import torch
import transformers
from mlx_lm.models.cache import make_prompt_cache

import effort
from effort import EffortError, reference, store
from effort.convert import convert
from effort.families.config import FULL, SLIDING
from effort.runtime import loading, memory
from effort.runtime.model import layers
from effort.runtime.model.meter import Meter
from tests import models
from tests.converting.helpers import unseal
from tests.exchange import vocabularies
from tests.models import kl
from tests.running import succeeds

TOKENS = np.random.default_rng(0).integers(3, 320, (1, 40))


def logits(model, tokens=TOKENS, **options):
    return np.array(model(mx.array(tokens), **options))


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 3000.0, **settings}}


SCALED = {"factor": 4.0, "original_max_position_embeddings": 64}
GROWING = {"factor": 32.0, "original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.7}
FAMILIES = {
    "mistral": ("mistral", {}),
    "mistral, sliding window": ("mistral", {"sliding_window": 6}),
    "ministral": ("ministral", {"sliding_window": 6, "layer_types": [FULL, SLIDING]}),
    "ministral 3": ("ministral3", rope("yarn", **GROWING)),
    "mixtral": ("mixtral", {}),
    "mixtral, a window in every layer": (
        "mixtral", {"sliding_window": 6, "layer_types": [FULL, SLIDING]}
    ),
    "mixtral, own head size": ("mixtral", {"head_dim": 32, **rope("linear", factor=2.0)}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2, some windows": (
        "qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
    ),
    "qwen3": ("qwen3", {"attention_bias": True}),
    "qwen3, yarn": ("qwen3", rope("yarn", **SCALED)),
    "llama, biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama 3": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SCALED)),
}  # fmt: skip


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize("case", FAMILIES)
def test_fp16_at_full_effort_agrees_with_transformers(tmp_path, monkeypatch, case, as_on_a_gpu):
    """With a GPU the blocks and the head are MLX's, and without one NumPy's."""
    monkeypatch.setattr(layers, "on_gpu", lambda: as_on_a_gpu)
    family, changes = FAMILIES[case]
    # With larger weights, one near tie in a router moves its token by more than the whole bound.
    source = models.save(tmp_path, family, initializer_range=0.06, **changes)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    want = theirs(torch.as_tensor(TOKENS), use_cache=False).logits.detach()
    model, _ = effort.load(convert(source, tmp_path / "out", fp16=True, quiet=True)[0])
    assert kl(want, logits(model)) < 0.002  # 80 expert indices arrive sorted, 2 do not
    cache = make_prompt_cache(model)
    steps = [logits(model, TOKENS[:, t : t + 1], cache=cache) for t in range(12)]
    assert kl(want[:, :12], np.concatenate(steps, axis=1)) < 0.002
    assert kl(want, logits(loading.load_dense(source)[0])) < 1e-6  # the graph itself is exact


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", ["mistral", "ministral", "mixtral", "llama", "qwen2", "qwen3"])
def test_planes_at_full_effort_agree_with_transformers(tmp_path, family, tied):
    source = models.save(tmp_path, family, initializer_range=0.06, tie_word_embeddings=tied)
    model, _ = effort.load(convert(source, tmp_path / "out", planes=True, quiet=True)[0])
    assert 0 < kl(models.logits_of(source, TOKENS), logits(model)) < 0.002


@pytest.mark.parametrize("kind", ["FP16", "Q8"])
def test_less_effort_reads_less_and_strays_further(buckets, kind):
    model, _ = effort.load(buckets / store.index_name(kind))
    want, divergences = logits(loading.load_dense(buckets)[0]), []
    for model.effort in (1.0, 0.6, 0.2):
        model.dial.meter = Meter()
        divergences.append(kl(want, logits(model)))
        assert model.effort <= model.dial.meter.share < model.effort + 0.02
    assert divergences == sorted(divergences) and divergences[0] < 0.01 < divergences[2]


def test_the_back_end_agrees_with_the_reference_in_a_whole_model(buckets):
    ours, plain = (effort.load(buckets, 0.5, backend=name)[0] for name in ("auto", "reference"))
    assert kl(logits(plain, TOKENS[:, :8]), logits(ours, TOKENS[:, :8])) < 0.002


def test_mlx_lm_generates_and_the_dial_turns_between_tokens(buckets):
    model, tokenizer = effort.load(buckets)
    steady = list(mlx_lm.stream_generate(model, tokenizer, "The quick", max_tokens=12))
    text = mlx_lm.generate(model, tokenizer, "The quick", max_tokens=12)
    assert text == "".join(response.text for response in steady)
    turned = []
    for response in mlx_lm.stream_generate(model, tokenizer, "The quick", max_tokens=12):
        turned.append(response.token)
        if len(turned) == 3:
            model.effort = 0.05
    assert turned[:3] == [response.token for response in steady[:3]]
    assert turned != [response.token for response in steady]


def test_ranks_load_only_the_first_slices(buckets):
    name = "layers.0.feed_forward.experts.0.w1"
    whole, cut = effort.load_matrix(buckets, name), effort.load_matrix(buckets, name, ranks=3)
    assert np.array_equal(cut.tensors["buckets"], whole.tensors["buckets"][: 3 * 128])
    x = np.random.default_rng(0).normal(size=(2, 1, 128))
    np.testing.assert_allclose(effort.bucket_mul(cut, x), x @ reference.decode(cut).T, atol=0.01)
    model, _ = effort.load(buckets, ranks=2)
    model.dial.meter = Meter()
    logits(model)
    assert model.dial.meter.share == 0.25


def test_a_model_that_does_not_fit_names_the_ranks_that_do(buckets, monkeypatch):
    room = memory.needed(store.open_store(buckets), 5)
    monkeypatch.setattr(memory, "available", lambda: room + 1)
    with pytest.raises(EffortError, match="--ranks 5 fits"):
        effort.load(buckets)
    effort.load(buckets, ranks=5)


@pytest.mark.parametrize("value", [0, -0.5, 1.01, float("nan"), True, "0.5", None, 10**400])
def test_an_effort_outside_the_dial(buckets, value):
    with pytest.raises(EffortError, match="above 0 and at most 1"):
        effort.load(buckets, value)


def test_tokenizers_resaved_damaged_and_missing(buckets, tmp_path):
    folder = shutil.copytree(buckets, tmp_path / "copy")
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes(codecs.BOM_UTF8 + (folder / name).read_bytes())
    assert effort.load(folder)[1].encode("The fox") == effort.load(buckets)[1].encode("The fox")
    for index in folder.glob("buckets-*.index.json"):
        unseal(index)
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(EffortError, match="cannot load the tokenizer"):
        effort.load(folder)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(EffortError, match="has no tokenizer"):
        effort.load(folder)


def test_experts_of_one_projection_in_different_formats(tmp_path, capsys):
    source = models.save(tmp_path / "source", "mixtral")
    fp16, q8 = convert(source, tmp_path / "both", fp16=True, q8=True, quiet=True)
    succeeds(
        capsys, "merge", "--base", fp16, "--take", "*.experts.1.*", q8, "--out", tmp_path / "m"
    )
    mixed, plain = logits(effort.load(tmp_path / "m")[0]), logits(effort.load(fp16)[0])
    assert 0 < kl(plain, mixed) < 0.002


@pytest.mark.parametrize("name", ["tokenizer.model", "tokenizer.model.v3", "tekken.json"])
def test_a_lone_tokenizer_file_is_enough_to_run(source, out, name):
    for path in [*source.glob("tokenizer*"), source / "chat_template.jinja"]:
        path.unlink()
    if name == "tekken.json":
        vocabularies.save_tekken(source / name, listed=False)
    else:
        pieces = vocabularies.save_sentencepiece(source / name).encode("The quick fox")
    model, tokenizer = effort.load(convert(source, out, quiet=True)[0])
    tokens = tokenizer.encode("The quick fox")
    assert tokens[0] == 1 and tokenizer.decode(tokens[1:]).strip() == "The quick fox"
    assert name == "tekken.json" or tokens[1:] == pieces
    assert mlx_lm.generate(model, tokenizer, "The", max_tokens=5)
