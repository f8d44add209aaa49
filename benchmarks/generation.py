"""Tokens per second of a reply and of a prompt, beside llama.cpp and, on a Mac, mlx-lm.

python benchmarks/generation.py --llama-cpp DIR --work DIR --text FILE [--model SOURCE]
"""

import argparse
import functools
import json
import statistics
import sys

import common
import mlx.core as mx
import mlx_lm
import peers
import replies
from common import run

import effort
from effort.io import files

PROMPT_TOKENS, NEW_TOKENS = 256, 64

parser = argparse.ArgumentParser(description=__doc__)
peers.add_arguments(parser)
parser.add_argument("--rounds", type=int, default=3)
args = parser.parse_args()
made = peers.Files(args)
attention = {}


def llama_cpp(kind):
    """The first round tries flash attention on and off, and the later ones take the faster."""
    speeds = []
    for size in ((0, NEW_TOKENS), (PROMPT_TOKENS, 0)):
        flags = "-m", made.gguf(kind), "-p", size[0], "-n", size[1], "-t", common.CORES, "-r", 1
        flags += "-fa", ",".join(attention.get((kind, size), ["off", "on"])), "-o", "json"
        found = [r["avg_ts"] for r in json.loads(run(made.programs / "llama-bench", *flags).output)]
        attention.setdefault((kind, size), [("off", "on")[found.index(max(found))]])
        speeds.append(max(found))
    return speeds


def ours(generator, level, tokens=NEW_TOKENS):
    """A prompt is read at effort 1, whatever the reply's effort, so it is timed once."""
    prompt = replies.prompt_speed(generator, PROMPT_TOKENS) if level == 1 else None
    return [replies.reply_speed(generator, level, tokens), prompt]


def through_mlx_lm(model, tokenizer):
    *_, reply = mlx_lm.stream_generate(model, tokenizer, "Paris", NEW_TOKENS)
    *_, prompt = mlx_lm.stream_generate(model, tokenizer, list(range(PROMPT_TOKENS)), 1)
    return [reply.generation_tps, prompt.prompt_tps]


jobs = {
    f"llama.cpp {kind}": functools.partial(llama_cpp, kind) for kind in (*peers.K_QUANTS, "Q8_0")
}
planes = replies.generator(*effort.load(made.buckets("Planes")))
for level in (1.0, 0.75, 0.625, 0.5, 0.375, 0.25):
    jobs[f"Planes, effort {level:g}"] = functools.partial(ours, planes, level)
for ranks in (3, 2):
    fewer = replies.generator(*effort.load(made.buckets("Planes"), ranks=ranks))
    jobs[f"Planes, {ranks} ranks, effort 1"] = functools.partial(ours, fewer, 1.0)
q8 = replies.generator(*effort.load(made.buckets("Q8")))
for level in (1.0, 0.5):
    jobs[f"Q8, effort {level:g}"] = functools.partial(ours, q8, level, NEW_TOKENS // 4)
for bits in (4, 8) if mx.default_device() == mx.gpu else ():
    if not (folder := made.folder / f"mlx-{bits}").exists():
        flags = "--hf-path", made.source, "--mlx-path", folder, "-q", "--q-bits", bits
        run(sys.executable, "-m", "mlx_lm", "convert", *flags)
    jobs[f"MLX {bits}-bit"] = functools.partial(through_mlx_lm, *mlx_lm.load(folder))
rounds = [{name: job() for name, job in jobs.items()} for _ in range(args.rounds)]

results = {}
for name in jobs:
    reply, prompt = zip(*(found[name] for found in rounds), strict=True)
    results[name] = {
        "reply": statistics.median(reply),
        "range": f"{min(reply):.1f}-{max(reply):.1f}",
        "prompt": prompt[0] and statistics.median(prompt),
    }
(made.folder / "speed.json").write_bytes(files.json_bytes(results))

q5, q8_0 = results["llama.cpp Q5_K_M"], results["llama.cpp Q8_0"]
print(f"{args.model}; {common.machine()}; tokens/s, the median of {args.rounds}")
print(f"{'':28}{'reply':>7}{'range':>14}{'x Q5_K_M':>10}{'x Q8_0':>8}{'prompt':>8}{'x Q5_K_M':>10}")
for name, r in results.items():
    ratios = f"{r['reply'] / q5['reply']:10.2f}{r['reply'] / q8_0['reply']:8.2f}"
    reading = f"{r['prompt']:8.1f}{r['prompt'] / q5['prompt']:10.2f}" if r["prompt"] else ""
    print(f"{name:28}{r['reply']:7.1f}{r['range']:>14}{ratios}{reading}")
