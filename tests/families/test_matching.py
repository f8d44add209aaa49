"""Each family against transformers: from its makers' config, and from transformers' defaults."""

import pytest
import torch

from effort.families.config import is_built_in
from effort.families.generic import blueprint
from tests import models
from tests.families import defaults, published
from tests.families.verdicts import MATCHES, REFUSED, TOKENS, judge

# Each has an option that transformers' defaults lack.
QUICK = [
    "google/gemma-4-26B-A4B",  # the keys are also the values, in layers with heads of their own
    "tiiuae/Falcon-H1-3B-Instruct",  # a multiplier for the keys
    "tencent/HunyuanImage-2.1/reprompt",  # yarn's settings in another kind of rope
    "XiaomiMiMo/MiMo-V2-Flash",  # a window that is one longer in transformers than in mlx-lm
]
# benchmarks/families.md has the causes.
REFUSED_BY_DEFAULT = {
    "bailing_hybrid", "bitnet", "ernie4_5_moe", "glm_moe_dsa", "kimi_k25", "kimi_linear", "lfm2_vl",
    "llama4_text", "mimo_v2_flash", "minimax", "minimax_m3_vl_text", "muse_spark", "nanochat",
    "olmo_hybrid",
}  # fmt: skip


@pytest.mark.parametrize("name", QUICK)
def test_an_option_that_only_a_published_config_has(tmp_path, name):
    verdict = judge(tmp_path, published.save(tmp_path, name, TOKENS), planes=False)
    assert verdict.word == MATCHES, verdict.detail


@pytest.mark.parametrize("name", ["google/gemma-3n-E2B", "google/gemma-4-E2B-it"])
def test_layers_that_share_keys_and_values_may_have_weights_for_their_own(tmp_path, name):
    """The published checkpoints hold such weights, and those that transformers saves do not."""

    def add_spares(tensors):
        for part in ("k_proj", "v_proj", "k_norm"):
            for own in [key for key in tensors if f".layers.4.self_attn.{part}" in key]:
                assert own.replace(".4.", ".9.") not in tensors
                tensors[own.replace(".4.", ".9.")] = torch.ones_like(tensors[own])

    want = published.save(tmp_path, name, TOKENS)
    models.edit_tensors(tmp_path, add_spares)
    verdict = judge(tmp_path, want, planes="3n" in name)
    assert verdict.word == MATCHES, verdict.detail


@pytest.mark.slow
@pytest.mark.parametrize("name", published.CONFIGS)
def test_a_published_config(tmp_path, name):
    if not is_built_in(published.CONFIGS[name]):
        blueprint.draw(published.CONFIGS[name], name)  # at its full size, with no weights
    verdict = judge(tmp_path, published.save(tmp_path, name, TOKENS))
    assert verdict.word == MATCHES, verdict.detail


@pytest.mark.slow
@pytest.mark.parametrize("family", defaults.families())
def test_transformers_defaults(tmp_path, family):
    verdict = judge(tmp_path, defaults.save(tmp_path, family, TOKENS))
    allowed = (MATCHES, REFUSED) if family in REFUSED_BY_DEFAULT else (MATCHES,)
    assert verdict.word in allowed, verdict.detail
