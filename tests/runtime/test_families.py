"""Families that are not built in, through mlx-lm's classes, against transformers."""

import json
import shutil

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import torch

import effort
from effort import EffortError, store
from effort.checkpoint import open_checkpoint
from effort.convert import convert
from effort.families.config import FULL, SLIDING
from effort.io.arrays import BF16, F16
from effort.io.folders import Folder
from effort.runtime import loading
from effort.runtime.model.meter import Meter
from tests import models, tiny
from tests.cases import assert_same_bytes
from tests.converting.helpers import stored
from tests.models import kl
from tests.running import refuses, succeeds

TOKENS = np.random.default_rng(0).integers(3, 320, (1, 40))
NAMED = {
    "qwen3_moe": {},
    "gemma2": {},  # mlx-lm's class has no window
    "gemma3_text": {"layer_types": [SLIDING, FULL]},
    "phi3": {"partial_rotary_factor": 0.5, "sliding_window": 8},
    "granite": {"embedding_multiplier": 3.0, "logits_scaling": 0.5, "residual_multiplier": 0.4},
    "smollm3": {"no_rope_layer_interval": 2},
    "olmo2": {},
    "gpt2": {},
}


def save(folder, family, saving=None, **changes):
    tiny.build(tiny.config_of(family, 2, **changes)).save_pretrained(folder, **saving or {})
    models.save_tokenizer(folder)
    return folder


def planes(source, name="out"):
    return convert(source, source / name, planes=True, quiet=True)[0]


def logits(model, tokens=TOKENS, **options):
    return np.array(model(mx.array(tokens), **options))


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    source = save(tmp_path_factory.mktemp("moe"), "qwen3_moe")
    planes(source)
    return source


@pytest.fixture
def changed(moe, tmp_path):
    return shutil.copytree(moe, tmp_path / "source", ignore=shutil.ignore_patterns("out"))


@pytest.mark.parametrize(
    ("family", "tied", "ranks", "bound"),
    [
        ("gpt2", True, None, 0.005),
        ("gpt2", True, 3, 0.025),
        ("gpt2", False, None, 0.005),
        ("gptj", False, 3, 0.025),  # a head of its own, with a bias
    ],
)
def test_a_head_that_shifts_every_logit_as_gpt2s_does(tmp_path, family, tied, ranks, bound):
    """The head's two columns are exact. The mean moves by the layers' error in their inputs."""
    made = tiny.build(tiny.config_of(family, 2, tie_word_embeddings=tied))
    made.lm_head.weight.data[:, [3, 40]] = -0.3
    made.transformer.ln_f.bias.data[[3, 40]] = 250
    made.save_pretrained(tmp_path)
    models.save_tokenizer(tmp_path)
    want, index = tiny.logits_of(tmp_path, TOKENS), planes(tmp_path)
    got = logits(effort.load(index, ranks=ranks)[0])
    assert want.max() < -100 and abs(got.mean() - want.mean()) < bound
    assert kl(want, got) < 0.004
    np.testing.assert_allclose(logits(loading.load_dense(tmp_path)[0]), want, atol=0.01)


def test_a_built_in_family_s_tied_head_with_such_columns(tmp_path):
    made = models.build("llama", tie_word_embeddings=True)
    made.lm_head.weight.data[:, [3, 40]] = -0.3
    made.model.norm.weight.data[[3, 40]] = 2000
    made.save_pretrained(tmp_path)
    models.save_tokenizer(tmp_path)
    assert kl(tiny.logits_of(tmp_path, TOKENS), logits(effort.load(planes(tmp_path))[0])) < 0.004


@pytest.mark.parametrize(
    ("family", "declared", "prefix"),
    [
        ("deepseek_v3", 1, "model.layers.2."),
        ("qwen3_moe", None, "model.layers.2."),  # known by its eh_proj alone
        ("qwen3", None, "mtp.layers.0."),
    ],
)
def test_layers_for_multi_token_prediction_are_left_out(tmp_path, family, declared, prefix):
    def add(tensors):
        for name in [name for name in tensors if ".layers.1." in name]:
            tensors[name.replace("model.layers.1.", prefix)] = tensors[name].clone()
        if not declared:
            tensors[f"{prefix}eh_proj.weight"] = torch.ones(64, 128)

    source = save(tmp_path, family, **{"num_nextn_predict_layers": declared} if declared else {})
    before = open_checkpoint(Folder(source))
    models.edit_tensors(source, add)
    after = open_checkpoint(Folder(source))
    assert (after.config, after.weights.keys()) == (before.config, before.weights.keys())
    assert any("left out" in note for note in after.notes)


def test_a_layer_too_many_is_refused(changed):
    models.edit_tensors(changed, lambda t: t.update({"model.layers.2.norm.weight": torch.ones(64)}))
    with pytest.raises(EffortError, match=r"no place for the tensor model\.layers\.2"):
        open_checkpoint(Folder(changed))


@pytest.mark.parametrize("other", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", NAMED)
def test_planes_at_full_effort_agree_with_transformers(tmp_path, family, other):
    """Every second family has its head tied, and the slow run tries each the other way."""
    tied = list(NAMED).index(family) % 2 != other
    source = save(tmp_path, family, tie_word_embeddings=tied, **NAMED[family])
    want, (model, _) = tiny.logits_of(source, TOKENS), effort.load(planes(source))
    assert model.config["tie_word_embeddings"] == tied
    assert 0 < kl(want, logits(model)) < 0.004
    exact, _ = loading.load_dense(source)
    cache = exact.make_cache()
    exact.prefill(TOKENS[0, :37].tolist(), cache)
    steps = [logits(exact, TOKENS[:, t, None], cache=cache) for t in range(37, 40)]
    assert kl(want[:, 37:], np.concatenate(steps, axis=1)) < 1e-6


@pytest.mark.parametrize("family", ["gemma3", "mamba", "deepseek_v3"])
def test_a_wrapper_a_state_space_model_and_latent_attention(capsys, tmp_path, out, family):
    source = save(tmp_path / "source", family)
    said = succeeds(capsys, "convert", "--model", source, "--out", out, "--planes")
    assert ("left out the vision parts" in said) == (family == "gemma3")
    assert "% of the weights stay dense" in said
    model, tokenizer = effort.load(out)
    assert kl(tiny.logits_of(source, TOKENS), logits(model)) < 0.004
    assert mlx_lm.generate(model, tokenizer, "The quick", max_tokens=3)


def test_the_commands_take_a_generic_folder(capsys, moe, changed, tmp_path):
    out, text = moe / "out", tmp_path / "text.txt"
    text.write_text(models.TEXT)
    assert "switch_mlp.up_proj.experts.3" in succeeds(capsys, "verify", out, "--model", moe)
    described = json.loads(succeeds(capsys, "inspect", out, "--json"))["model"]
    assert (described["type"], described["experts"]) == ("qwen3_moe", 4)
    succeeds(capsys, "generate", "--model", out, "--prompt", "The", "--max-tokens", 3, "--ranks", 3)
    options = "--reference", moe, "--text", text, "--windows", 1, "--window-tokens", 32
    assert "KL" in succeeds(capsys, "evaluate", "--model", out, *options)

    resumed = shutil.copytree(out, tmp_path / "resumed")
    next(resumed.glob("*00002-of*")).unlink()
    assert "kept 1 of 2" in succeeds(
        capsys, "convert", "--model", changed, "--out", resumed, "--planes"
    )
    assert models.snapshot(resumed) == models.snapshot(out)


def test_fused_experts_and_a_wrappers_prefix_give_the_same_bytes(moe, tmp_path):
    source = save(tmp_path, "qwen3_moe", {"save_original_format": False})
    models.edit_tensors(source, lambda t: t.update({f"_orig_mod.{n}": t.pop(n) for n in list(t)}))
    assert_same_bytes(stored(planes(source).parent, "Planes"), stored(moe / "out", "Planes"))


def test_a_token_reads_only_the_experts_that_it_chose(moe, changed):
    """With the other experts' weights ruined, the token's logits stay the same."""
    model, _ = effort.load(moe / "out")
    before = logits(model, [[7]])  # on its own route, which a replaced module changes
    model.dial.meter, block, chosen = Meter(), model.layers[1].mlp, []
    experts = block.switch_mlp
    block.switch_mlp = lambda x, indices: (chosen.extend(indices.flatten()), experts(x, indices))[1]
    logits(model, [[7]])
    chosen = {int(expert) for expert in chosen}
    opened = store.open_store(moe / "out")
    read = [s for s in opened.formats if s != opened.head and not s.name.endswith((".2", ".3"))]
    assert len(chosen) == 2
    assert model.dial.meter.totals().weights_read == sum(np.prod(slot.shape) for slot in read)

    def ruin(tensors):
        for expert in {0, 1, 2, 3} - chosen:
            tensors[f"model.layers.1.mlp.experts.{expert}.down_proj.weight"].fill_(1000)

    models.edit_tensors(changed, ruin)
    assert np.array_equal(logits(effort.load(planes(changed))[0], [[7]]), before)


def large_gemma(folder):
    """Its activations pass fp16's range in every layer, and so does one norm's weight."""
    source = save(folder, "gemma3_text", tie_word_embeddings=False)

    def enlarge(tensors):
        for name in tensors:
            if "post_" in name or "pre_feedforward" in name:
                tensors[name] *= 1e6
        tensors["model.embed_tokens.weight"][5] = 1e5

    models.edit_tensors(source, enlarge)
    return source


def test_what_fp16_cannot_hold_keeps_its_type(tmp_path):
    source = large_gemma(tmp_path)
    tensors = store.open_store(index := planes(source)).tensors
    for name in ("model.layers.0.post_attention_layernorm.weight", "tok_embeddings.core"):
        assert tensors[name].spec.dtype == BF16
    assert tensors["model.norm.weight"].spec.dtype == F16
    model, _ = effort.load(index)
    assert kl(tiny.logits_of(source, TOKENS), logits(model)) < 0.004


def test_no_code_of_a_checkpoint_runs(capsys, changed, tmp_path):
    (changed / "evil.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    pointers = {"model_file": "evil.py", "auto_map": {"AutoConfig": "evil.Config"}}
    models.edit_json(changed / "config.json", **pointers)
    assert logits(effort.load(planes(changed))[0]).shape == (1, 40, 320)
    for kind in ("evil", "..evil", "cache", ["qwen3_moe"]):
        models.edit_json(changed / "config.json", model_type=kind)
        message = refuses(capsys, "convert", "--model", changed, "--planes", "--dry-run")
        assert f"{kind!r} is not supported" in message
    assert not (tmp_path / "ran").exists()


def test_a_family_that_only_mlx_lm_knows(tmp_path):
    source = save(tmp_path, "llama")
    want = tiny.logits_of(source, TOKENS)
    models.edit_json(source / "config.json", model_type="xverse")
    assert kl(want, logits(effort.load(planes(source))[0])) < 0.004


ROUTER = "model.layers.0.mlp.gate.weight"
REFUSALS = {
    "activation": ({"hidden_act": "relu"}, None, "hidden_act is 'relu'"),
    "bidirectional": ({"is_causal": False}, None, "is_causal"),
    "rope": ({"rope_parameters": {"rope_type": "linear", "factor": -1}}, None, "factor"),
    "endless layers": ({"num_hidden_layers": 10**12}, None, "num_hidden_layers"),
    "wrong type": ({"hidden_size": "64"}, None, "hidden_size"),
    "quantized": ({"quantization_config": {"quant_method": "gptq"}}, None, "full-precision"),
    "unknown key": ({"route_sharpness": 2}, None, "unknown setting for qwen3_moe: 'route_sharp"),
    "unknown in rope": (
        {"rope_parameters": {"rope_theta": 1e4, "twist": 2}},
        None,
        "unknown rope setting 'twist'",
    ),
    "other shape": ({"moe_intermediate_size": 128}, None, "128"),
    "missing": ({}, lambda tensors: tensors.pop(ROUTER), ROUTER),
    "no head": ({}, lambda tensors: tensors.pop("lm_head.weight"), "not tied"),
    "stray": ({}, lambda tensors: tensors.update(score=torch.ones(2)), "no place for the tensor"),
    "nan": ({}, lambda tensors: tensors[ROUTER].fill_(float("nan")), ROUTER),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_refused_by_name(capsys, changed, out, case):
    settings, change, cause = REFUSALS[case]
    models.edit_json(changed / "config.json", **settings)
    if change:
        models.edit_tensors(changed, change)
    assert cause in refuses(capsys, "convert", "--model", changed, "--out", out, "--planes")
    assert not list(out.glob("*.index.json"))


@pytest.mark.parametrize("flags", [["--q8"], ["--planes", "--fp16"]])
def test_the_other_formats_point_to_planes(capsys, moe, out, flags):
    assert "only with --planes" in refuses(capsys, "convert", "--model", moe, "--out", out, *flags)


@pytest.mark.parametrize(
    "family, changes, cause",
    [
        ("ernie4_5_moe", {}, "e_score_correction_bias"),
        ("gemma3_text", {"layer_types": [FULL, SLIDING]}, "layer_types"),
        ("falcon_mamba", {"rescale_prenorm_residual": True}, "rescale_prenorm_residual"),
        ("jamba", {"attn_layer_offset": 1, "attn_layer_period": 2}, "num_experts"),
    ],
)
def test_what_mlx_lm_would_run_wrongly_is_refused(tmp_path, family, changes, cause):
    with pytest.raises(EffortError, match=cause):
        planes(save(tmp_path, family, **changes))
