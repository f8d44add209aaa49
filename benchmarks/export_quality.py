"""Perplexity of GGUF exports under llama.cpp, beside transformers' on the same tokens.

python benchmarks/export_quality.py --text wiki.valid.raw      (llama.cpp's programs on PATH)
"""

import argparse
import json
import math
import re
import subprocess
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers

from effort import cli
from effort.convert import convert
from effort.io import files, sources

CONTEXT = 512


def output_of(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, check=True)
    return (done.stderr + b"\n" + done.stdout).decode(errors="replace")


def source_perplexity(folder: Path, tokens: list[int]) -> float:
    """As llama-perplexity scores: the second half of each window."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    half, losses = CONTEXT // 2, []
    with torch.no_grad():
        for window in torch.tensor(tokens).reshape(-1, CONTEXT):
            logits = model(window[None]).logits[0, half:-1]
            losses.append(torch.nn.functional.cross_entropy(logits, window[half + 1 :]).item())
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=8)
    args = parser.parse_args()
    folder = sources.locate(args.model)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder.fetch("tokenizer.json")))
    if tokenizer.encode("").ids:
        parser.error("llama-perplexity would put this model's BOS in every window")
    tokens = tokenizer.encode(files.read_text(args.text)).ids
    if len(tokens) <= args.windows * CONTEXT:
        parser.error(f"the text has only {len(tokens)} tokens")

    with tempfile.TemporaryDirectory() as scratch:
        fp16, q8, planes = convert(args.model, scratch, fp16=True, q8=True, planes=True, quiet=True)
        expected = source_perplexity(folder.path, tokens[: args.windows * CONTEXT])
        print(f"{'transformers, fp32':24}{expected:8.3f}")
        path = Path(scratch, "model.gguf")
        for name, model, dtype in (
            ("checkpoint", folder.path, "f16"),
            ("FP16 buckets", fp16, "f16"),
            ("FP16 buckets", fp16, "q8_0"),
            ("Q8 buckets", q8, "f16"),
            ("Planes", planes, "f16"),
        ):
            flags = ["--format", "gguf", "--dtype", dtype, "--out", str(path), "--force", "--quiet"]
            if cli.main(["export", "--model", str(model), *flags]):
                raise SystemExit(1)
            both = "-m", path, "-f", args.text, "--no-escape"
            ids = json.loads(output_of("llama-tokenize", *both, "--ids").splitlines()[-1])
            log = output_of("llama-perplexity", *both, "-c", CONTEXT, "--chunks", args.windows)
            found = float(re.findall(r"Final estimate: PPL = ([0-9.]+)", log)[0])
            same = f"{len(ids)} tokens, {'the same' if ids == tokens else 'DIFFERENT'}"
            print(f"{f'{name}, {dtype}':24}{found:8.3f}{found / expected - 1:+8.2%}  {same}")


if __name__ == "__main__":
    main()
