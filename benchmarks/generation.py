"""Tokens a second and time to the first token, beside llama.cpp's Q8_0 and, on a Mac, mlx-lm.

python benchmarks/generation.py [--model SOURCE] [--rounds 5]     (llama.cpp on PATH)
"""

import argparse
import functools
import json
import statistics
import sys

import common
import mlx.core as mx
import mlx_lm
from common import EFFORT, run

import effort

PROMPT_TOKENS, NEW_TOKENS = 64, 32
PROMPT = "Paris is a city with a long history, and many people visit it every year. " * 8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default=common.SMOLLM2)
parser.add_argument("--rounds", type=int, default=5)
args = parser.parse_args()
source = common.local(args.model)


def through_mlx_lm(model, tokenizer, level=None):
    """Seconds to the first token, and tokens a second."""
    if level is not None:
        model.effort = level
    prompt = tokenizer.encode(PROMPT)[:PROMPT_TOKENS]
    *_, last = mlx_lm.stream_generate(model, tokenizer, prompt, NEW_TOKENS)
    return last.prompt_tokens / last.prompt_tps, last.generation_tps


def through_llama_cpp(path):
    sizes = "-p", PROMPT_TOKENS, "-n", NEW_TOKENS, "-t", common.CORES
    prompt, reply = json.loads(run("llama-bench", "-m", path, *sizes, "-r", 1, "-o", "json").output)
    return PROMPT_TOKENS / prompt["avg_ts"], reply["avg_ts"]


with common.workspace() as work:
    run(*EFFORT, "convert", "--model", source, "--out", work / "buckets", "--q8")
    export = "--format", "gguf", "--dtype", "q8_0", "--out", work / "q8.gguf"
    run(*EFFORT, "export", "--model", source, *export)
    model, tokenizer = effort.load(work / "buckets", 0.5)
    if "Paris" not in mlx_lm.generate(model, tokenizer, "The capital of France is", max_tokens=8):
        raise SystemExit("the model gives a wrong answer")

    jobs = {"llama.cpp Q8_0": functools.partial(through_llama_cpp, work / "q8.gguf")}
    for level in (1.0, 0.7, 0.5, 0.3):
        jobs[f"Q8, effort {level}"] = functools.partial(through_mlx_lm, model, tokenizer, level)
    for bits in (4, 8) if mx.default_device() == mx.gpu else ():
        flags = "--hf-path", source, "--mlx-path", work / str(bits), "-q", "--q-bits", bits
        run(sys.executable, "-m", "mlx_lm", "convert", *flags)
        jobs[f"mlx-lm {bits}-bit"] = functools.partial(
            through_mlx_lm, *mlx_lm.load(work / str(bits))
        )
    rounds = [{name: job() for name, job in jobs.items()} for _ in range(args.rounds)]

results = {
    name: [statistics.median(found[name][i] for found in rounds) for i in (0, 1)] for name in jobs
}
print(f"{args.model}; {common.machine()}; {PROMPT_TOKENS} + {NEW_TOKENS} tokens")
print(f"{'':18}{'first token, s':>16}{'tokens/s':>10}{'x llama.cpp':>13}")
for name, (first, rate) in results.items():
    print(f"{name:18}{first:16.2f}{rate:10.1f}{rate / results['llama.cpp Q8_0'][1]:13.2f}")
