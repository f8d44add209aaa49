"""Config keys that no family of the table has.

A later model of a family may bring a setting that the installed libraries would both pass over.
So a key is refused unless the table has it, it is switched off, or it is known to be harmless.
"""

from __future__ import annotations

import functools
import re

from effort.families.generic import table
from effort.families.values import Config

_HARMLESS_KINDS = re.compile(
    "|".join(
        [
            # Where the file came from, and which tools it has been through.
            r"_.*|(.*[._])?(version|revision|name|path|class|license|url|dtype|quantization)(_.*)?",
            r"(unsloth|transformers|mlx|vllm|neuron|onnx|peft|lora|trl|liger|sglang)([._].*)?",
            # Tokens.
            r".*_token(_ids?|_index)?|.*_id|.*tokenizer.*",
            # Training.
            r".*(dropout|drop|jitter|checkpointing).*",
            r"(.*_)?(init|initializer|loss|aux|mtp|nextn|summary|train|training)(_.*)?",
            # Which kernel runs, and on how many devices.
            r"(.*_)?(kernels?|implementation|impl|flash|fused|cache|fp32|fp16|bf16)(_.*)?",
            r"(.*_)?(tp|ep|pp)(_.*)?",
            # Other senses, whose weights are left out.
            r"(.*_)?(vision|visual|image|img|video|audio|mm|multimodal|projector|patch)(_.*)?",
        ]
    )
)

# transformers 4 wrote these into a config of any family.
_COMMON = """
    add_cross_attention architectures auto_map bad_words_ids begin_suppress_tokens
    chunk_size_feed_forward cross_attention_hidden_size custom_pipelines diversity_penalty do_sample
    early_stopping encoder_no_repeat_ngram_size exponential_decay_length_penalty finetuning_task
    generation_config id2label is_causal is_decoder is_encoder_decoder label2id length_penalty
    max_length max_new_tokens min_length min_p model_file model_max_length model_type
    no_repeat_ngram_size num_beam_groups num_beams num_labels num_return_sequences output_attentions
    output_hidden_states output_scores padding_side prefix problem_type pruned_heads
    remove_invalid_values repetition_penalty return_dict return_dict_in_generate suppress_tokens
    task_specific_params temperature text_config tf_legacy_loss tie_encoder_decoder top_k top_p
    torchscript typical_p use_bfloat16
"""

# Makers' own code left these in published configs. transformers runs those models without them.
_LEFT_OVER = """
    altup_lr_multiplier attention_head_dim attn_layer_indices attn_output_gate attn_type_list
    block_norm_eps block_use_swiglu conv_dim conv_dim_out d_inner dense_list experts_per_token
    finetuned first_last_k_dense_replace full_attn_mod hidden_dim ignore_index inference_runner
    initial_context_length interpolate_factor is_llama_config keys_to_ignore_at_inference
    layer_switch layernorm_full_attention_beta layernorm_linear_attention_beta layernorm_mlp_beta
    load_balance_coeff mamba_use_mlp max_batch_size max_sequence_length mlp_expansion_factor
    mlp_intermediate_size mlp_type n_special norm_before_gate norm_type normalization_function
    num_expert_groups num_limited_groups num_reward_heads order_of_interleaved_layers org_vocab_size
    output_gate_type pad_key_length pad_vocab_size_multiple pool_type predict_special_tokens
    qk_norm_type reorder_qk_norm rms_norm rope_interleaved rotary rotary_scaling_factor
    shared_moe_mode sliding_windows ssm_cfg theta use_embedding_sharing use_gated_activation
    use_gemma_norm use_grouped_mm use_parallel_block use_parallel_embedding use_pos_enc
    use_rotary_pos_emb use_routing_bias validate_runner_input
"""


def unknown(config: Config) -> list[str]:
    """The keys to refuse, in a source's config and in its language model's."""
    inner = config.get("text_config")
    settings = [*config.items(), *(inner.items() if isinstance(inner, dict) else ())]
    return [key for key, value in settings if not _is_off(value) and not is_known(key)]


def is_known(key: str) -> bool:
    """A config is often made from a relative's, so any family's key counts."""
    return key in _listed() or bool(_HARMLESS_KINDS.fullmatch(key[:200]))


def _is_off(value: object) -> bool:
    return value is None or value is False or value in ([], {})


@functools.cache
def _listed() -> frozenset[str]:
    of_families = (family.keys for family in table.families().values())
    return frozenset([*_COMMON.split(), *_LEFT_OVER.split()]).union(*of_families)
