"""Quantize a model with mlx-lm's own methods, for `effort evaluate` to set beside a fit.

    python benchmarks/mlx_peers.py --out DIR [--model NAME] [--tokens N] [METHOD ...]

Each method runs mlx-lm's code with its default settings, at 4 bits, but calibrates on effort's
built-in text. It computes in fp32 and saves in the source's type, since MLX's 16-bit and quantized
matmuls are very slow on a CPU. On Linux MLX ships the reference BLAS: preload a fast one, as in
`LD_PRELOAD=libopenblas.so.0`.
"""

import argparse
import copy
from pathlib import Path

import common
import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
from mlx_lm import utils
from mlx_lm.quant import awq, dwq, dynamic_quant, gptq

from effort.checkpoint import open_checkpoint
from effort.io import sources
from effort.quantize import text
from effort.text.tokenizer import load_tokenizer

BITS, GROUP, SEED = 4, 64, 123


def dequantized(layer: nn.Module) -> mx.array:
    """In fp32, and with gradients for the scales and biases, which DWQ trains."""
    ones = mx.ones(layer.scales.shape)
    codes = mx.dequantize(layer.weight, ones, 0 * ones, layer.group_size, layer.bits)
    groups = mx.stop_gradient(codes).reshape(*ones.shape, -1)
    return (groups * layer.scales[..., None] + layer.biases[..., None]).flatten(-2)


def use_dense_matmuls() -> None:
    def linear(layer: nn.Module, x: mx.array) -> mx.array:
        return x @ dequantized(layer).T + layer.get("bias", 0)

    nn.QuantizedLinear.__call__ = nn.QuantizedEmbedding.as_linear = linear
    nn.QuantizedEmbedding.__call__ = lambda layer, tokens: dequantized(layer)[tokens]


def run_plain(model, config, windows, dtype, args):
    model.set_dtype(dtype)
    return utils.quantize_model(model, config, GROUP, BITS)


def run_gptq(model, config, windows, dtype, args):
    """Embeddings, and so a tied head, get its fallback of 6 bits."""
    model, quantization = gptq.gptq_quantize(model, windows, BITS, GROUP, 6, GROUP)
    return model, config | {"quantization": quantization}


def run_awq(model, config, windows, dtype, args):
    """Embeddings and the head get groups of 32."""
    awq.awq_quantize(model, windows, awq.AWQ_MODEL_CONFIGS[config["model_type"]], GROUP, BITS)
    for module in model.modules():
        module.pop("input_feat", None)
    return model, awq.update_config(model, config)


def run_dwq(model, config, windows, dtype, args):
    """The last batch only validates."""
    student, config = run_plain(copy.deepcopy(model), config, windows, dtype, args)
    samples, batch = [(window, 0) for window in windows.tolist()], args.dwq_batch
    dwq.dwq_quantize(
        student,
        lambda tokens, *_, **__: model(tokens),
        mlx.optimizers.Adam(learning_rate=args.dwq_rate, bias_correction=True),
        samples[:-batch],
        samples[-batch:],
        batch_size=batch,
        max_seq_length=windows.shape[1],
        seed=SEED,
        dtype=dtype,
    )
    return student, config


def run_dynamic_quant(model, config, windows, dtype, args):
    """The most sensitive matrices get 5 bits."""
    widths = BITS, GROUP, BITS + 1, GROUP
    sensitivities = dict(dynamic_quant.estimate_sensitivities(model, windows, *widths))
    model.set_dtype(dtype)
    threshold = dynamic_quant.estimate_threshold(model, sensitivities, args.dynamic_bits, *widths)

    def choose(path: str, _: nn.Module) -> dict | bool:
        return {"bits": BITS + 1, "group_size": GROUP} if sensitivities[path] > threshold else True

    return utils.quantize_model(model, config, GROUP, BITS, quant_predicate=choose)


METHODS = {
    "plain": run_plain,
    "gptq": run_gptq,
    "awq": run_awq,
    "dwq": run_dwq,
    "dynamic_quant": run_dynamic_quant,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("methods", nargs="*", metavar="METHOD", help=f"default: {' '.join(METHODS)}")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--out", type=Path, required=True, metavar="DIR", help="gets a folder for each method")
    add("--tokens", type=int, default=32768, help="of calibration text (default: %(default)s)")
    add("--dwq-rate", type=float, default=1e-6, help="its learning rate (default: %(default)s)")
    add("--dwq-batch", type=int, default=4, help="windows in a step (default: %(default)s)")
    add("--dynamic-bits", type=float, default=5.0, help="its target size (default: %(default)s)")
    args = parser.parse_args()
    if unknown := set(args.methods) - METHODS.keys():
        parser.error(f"no such method: {', '.join(unknown)}")

    source = common.local(args.model)
    checkpoint = open_checkpoint(sources.locate(source))
    tokenizer = load_tokenizer(checkpoint.folder, checkpoint.config)
    windows = mx.array(text.windows(None, tokenizer, args.tokens, None, print))
    if not mx.metal.is_available():
        use_dense_matmuls()
    for method in args.methods or METHODS:
        print(f"{method}: {windows.size} tokens")
        mx.random.seed(SEED)
        model, tokenizer, config = utils.load(str(source), return_config=True)
        dtype = model.layers[0].input_layernorm.weight.dtype
        model.set_dtype(mx.float32)
        model, config = METHODS[method](model, config, windows, dtype, args)
        model.set_dtype(dtype)
        print(f"{method}: {utils.compute_bits_per_weight(model):.3f} bits per weight")
        utils.save(args.out / method, source, model, tokenizer, config)


if __name__ == "__main__":
    main()
