"""Converting each kind of quantized source to Planes, beside the same shapes in bf16.

python benchmarks/sources.py [--layers 2] [--rounds 3] [KIND ...]

The shapes are Mistral-7B's, but for MXFP4, which has gpt-oss's experts. The weights are random
codes with ordinary scales.
"""

import argparse
import json
import math
import resource
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from importlib.resources import files
from pathlib import Path

import common
import gguf
import numpy as np
import sentencepiece
from common import EFFORT, run

from effort import store
from effort.families import config, layout
from effort.io import tensorfile
from effort.io.arrays import F32, U8, Shape, Spec, cut_to_bf16

Parts = dict[str, np.ndarray]  # by the ending of their names
Packer = Callable[[Shape], Parts]

BYTES = np.random.default_rng(0).integers(0, 256, 1 << 22, U8)
HALVES = common.random_bf16((1 << 22,))
# Where a block has its fp16 scales, and a value for them that gives weights of about 0.02.
GGML_SCALES = {
    "Q8_0": {0: 3e-4}, "Q6_K": {208: 2e-5}, "Q4_K": {0: 1e-4, 2: 8e-4}, "IQ2_XS": {0: 4e-4},
}  # fmt: skip
GPT_OSS = {
    "model_type": "gpt_oss", "hidden_size": 2880, "intermediate_size": 2880, "head_dim": 64,
    "num_attention_heads": 64, "num_key_value_heads": 8, "num_local_experts": 8,
    "num_experts_per_tok": 4, "vocab_size": 32000, "sliding_window": 128,
}  # fmt: skip


def filled(pool: np.ndarray, *shape: int) -> np.ndarray:
    return np.resize(pool, shape)


def bf16(shape: Shape) -> Parts:
    return {"": filled(HALVES, *shape)}


def mlx(bits: int, shape: Shape) -> Parts:
    rows, columns = shape
    step = np.full((rows, columns // 64), 0.07 / 2**bits, F32)
    return {
        "": filled(BYTES, rows, columns * bits // 8).view(np.uint32),
        ".scales": cut_to_bf16(step),
        ".biases": cut_to_bf16(-step * 2 ** (bits - 1)),
    }


def fp8(shape: Shape) -> Parts:
    codes = filled(BYTES & 0xF7, *shape).view(tensorfile.DTYPES["F8_E4M3"])  # without the NaNs
    return {"": codes, "_scale_inv": np.full([n // 128 for n in shape], 3e-4, F32)}


def mxfp4(shape: Shape) -> Parts:
    experts, inputs, outputs = shape
    groups = experts, outputs, inputs // 32
    return {"_blocks": filled(BYTES, *groups, 16), "_scales": np.full(groups, 120, U8)}


def save(folder: Path, settings: dict, tensors: Iterator[tuple[str, Shape, Packer]]) -> Path:
    """A shard for each tensor, so that this process holds only one."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings))
    for number, (name, shape, pack) in enumerate(listed := list(tensors)):
        parts = {
            (name.removesuffix(".weight") if ending[:1] == "." else name) + ending: array
            for ending, array in pack(shape).items()
        }
        path = folder / f"model-{number + 1:05}-of-{len(listed):05}.safetensors"
        specs = {part: Spec(array.dtype, array.shape) for part, array in parts.items()}
        with tensorfile.Writer(path, specs, {}) as writer:
            for part, array in parts.items():
                writer.append(part, array)
    return folder


def mistral_config(layers: int) -> config.Config:
    return config.complete({"model_type": "mistral", "num_hidden_layers": layers}, "")


def mistral(pack: Packer, quantization: dict | None, folder: Path, layers: int) -> Path:
    """As in real files, MLX quantizes the embeddings and the head too, and FP8 does not."""
    settings, tables = mistral_config(layers), pack is not fp8
    tensors = (
        (s.hf_name, s.shape, pack if s.bucketed or (tables and s.shape[1:]) else bf16)
        for s in layout.slots(settings)
    )
    return save(folder, settings | {"quantization_config": quantization}, tensors)


def gpt_oss(pack: Packer, folder: Path, layers: int) -> Path:
    import torch
    import transformers

    settings = transformers.AutoConfig.for_model(**GPT_OSS, num_hidden_layers=layers)
    with torch.device("meta"):
        shapes = transformers.AutoModelForCausalLM.from_config(settings).state_dict()
    tensors = ((n, tuple(t.shape), pack if t.ndim == 3 else bf16) for n, t in shapes.items())
    quantization = {"quant_method": "mxfp4"} if pack is mxfp4 else None
    return save(folder, settings.to_dict() | {"quantization_config": quantization}, tensors)


def gguf_file(kind: str, path: Path, layers: int) -> Path:
    """With Mistral's real vocabulary, since turning that into a tokenizer is part of the work."""
    settings, writer = mistral_config(layers), gguf.GGUFWriter(path, "llama", use_temp_file=True)
    for key, name in {
        "block_count": "num_hidden_layers", "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size", "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
    }.items():  # fmt: skip
        writer.add_uint32(f"llama.{key}", settings[name])
    writer.add_layer_norm_rms_eps(1e-5)
    pieces = files("mistral_common") / "data/tokenizer.model.v1"
    vocabulary = sentencepiece.SentencePieceProcessor(model_proto=pieces.read_bytes())
    writer.add_tokenizer_model("llama")
    writer.add_token_list(vocabulary.id_to_piece(list(range(len(vocabulary)))))

    ggml_type = gguf.GGMLQuantizationType[kind]
    values, size = gguf.GGML_QUANT_SIZES[ggml_type]
    blocks = filled(BYTES, len(BYTES) // size, size)
    for place, scale in GGML_SCALES[kind].items():
        blocks[:, place : place + 2] = np.array([scale], np.float16).view(U8)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for slot in layout.slots(settings):
        name = names.get_name(slot.hf_name, try_suffixes=[".weight"])
        if slot.shape[1:]:
            data = filled(blocks, math.prod(slot.shape) // values, size)
            writer.add_tensor(name, data.reshape(slot.shape[0], -1), raw_dtype=ggml_type)
        else:
            writer.add_tensor(name, np.ones(slot.shape, F32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
_PLAIN, _PLAIN_EXPERTS = partial(mistral, bf16, None), partial(gpt_oss, bf16)
# What writes each kind, and what writes the same shapes in bf16.
KINDS = {
    "MLX-4": (partial(mistral, partial(mlx, 4), {"bits": 4, "group_size": 64}), _PLAIN),
    "MLX-6": (partial(mistral, partial(mlx, 6), {"bits": 6, "group_size": 64}), _PLAIN),
    "FP8": (partial(mistral, fp8, _FP8), _PLAIN),
    **{kind: (partial(gguf_file, kind), _PLAIN) for kind in GGML_SCALES},
    "MXFP4": (partial(gpt_oss, mxfp4), _PLAIN_EXPERTS),
}


def converted(source: Path, out: Path) -> tuple[float, float, float]:
    """Seconds, CPU seconds and peak bytes."""
    shutil.rmtree(out, ignore_errors=True)
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = run(*EFFORT, "convert", "--model", source, "--planes", "--out", out)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return done.seconds, sum(after[:2]) - sum(before[:2]), done.peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(KINDS))
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(f"{args.layers} layers; {common.machine()}; median of {args.rounds}, each beside bf16")
    print(f"{'':8}{'seconds':>8}{'x bf16':>8}{'CPU x bf16':>12}{'peak GB':>9}{'bf16 GB':>9}")
    with common.workspace() as work:
        plain, out = {}, work / "out"
        for kind in args.kinds or KINDS:
            write, write_plain = KINDS[kind]
            if write_plain not in plain:
                plain[write_plain] = write_plain(work / f"bf16-{len(plain)}", args.layers)
            (work / kind).mkdir()
            source = write(work / kind / "model", args.layers)
            converted(source, out)  # compiles its kernels
            common.check_conversion(source, out / store.index_name("Planes"))
            pair = source, plain[write_plain]
            rounds = [[converted(each, out) for each in pair] for _ in range(args.rounds)]
            ours, base = np.median(rounds, axis=0)
            ratios = f"{ours[0] / base[0]:8.2f}{ours[1] / base[1]:12.2f}"
            peaks = f"{ours[2] / 1e9:9.2f}{base[2] / 1e9:9.2f}"
            print(f"{kind:8}{ours[0]:8.2f}{ratios}{peaks}", flush=True)
            shutil.rmtree(work / kind)


if __name__ == "__main__":
    main()
