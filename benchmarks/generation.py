"""Tokens per second of a reply and of a prompt, beside llama.cpp and, on a Mac, mlx-lm.

python benchmarks/generation.py --llama-cpp DIR --work DIR --text FILE --fits DIR [--avx2]
"""

import argparse
import functools
import json
import statistics
import sys
from pathlib import Path

import common
import mlx.core as mx
import mlx_lm
import peers
import replies
from common import run

import effort
from effort.backends.cpu import native
from effort.backends.cpu.emit import Target

PROMPT_TOKENS, NEW_TOKENS = 256, 32

parser = argparse.ArgumentParser(description=__doc__)
peers.add_arguments(parser)
add = parser.add_argument
add("--fits", type=Path, required=True, help="the folder of figures that fitting.py names")
add("--avx2", action="store_true", help="hold effort to AVX2, for a llama.cpp that is built so")
add("--rounds", type=int, default=3)
args = parser.parse_args()
made = peers.Files(args)
attention = {}
if args.avx2:
    native.target = functools.partial(Target, native.target().triple, "haswell", "+avx2,+fma,+f16c")


def llama_cpp(path, sizes=((0, NEW_TOKENS), (PROMPT_TOKENS, 0))):
    """The first round tries flash attention on and off, and the later ones take the faster."""
    speeds = {}
    for name, size in zip(("reply", "prompt"), sizes, strict=False):
        flags = "-m", path, "-p", size[0], "-n", size[1], "-t", common.CORES, "-r", 1, "-o", "json"
        flags += "-fa", ",".join(attention.get((path, size), ["off", "on"]))
        found = [r["avg_ts"] for r in json.loads(run(made.programs / "llama-bench", *flags).output)]
        attention.setdefault((path, size), [("off", "on")[found.index(max(found))]])
        speeds[name] = max(found)
    return speeds


def ours(engine, level, tokens=NEW_TOKENS, everything=True):
    speeds = {"reply": replies.reply_speed(engine, level, tokens)}
    if everything:
        speeds["eight"] = replies.batch_speed(engine, level, tokens // 2)
    if everything and level == 1:  # a prompt is read at effort 1, whatever the reply's
        speeds["prompt"] = replies.prompt_speed(engine, PROMPT_TOKENS)
    return speeds


def through_mlx_lm(model, tokenizer):
    *_, reply = mlx_lm.stream_generate(model, tokenizer, "Paris", NEW_TOKENS)
    *_, prompt = mlx_lm.stream_generate(model, tokenizer, list(range(PROMPT_TOKENS)), 1)
    return {"reply": reply.generation_tps, "prompt": prompt.prompt_tps}


def loaded(folder):
    return replies.generator(*effort.load(folder))


jobs, only_reply = {}, ((0, NEW_TOKENS),)
for kind in ("Q4_K_M", "IQ4_XS", "IQ3_XXS"):
    sizes = (only_reply,) if kind == "IQ3_XXS" else ()
    jobs[f"llama.cpp {kind}"] = functools.partial(llama_cpp, args.fits / f"{kind}.gguf", *sizes)
    jobs[f"Fitted to {kind}'s size"] = functools.partial(
        ours, loaded(args.fits / f"buckets {kind}"), 1
    )
for kind in ("Q5_K_M", "Q8_0"):
    jobs[f"llama.cpp {kind}"] = functools.partial(llama_cpp, made.gguf(kind), only_reply)
planes = loaded(made.buckets("Planes"))
for level in (0.5, 0.375, 0.75, 1):
    jobs[f"Planes, effort {level:g}"] = functools.partial(
        ours, planes, level, everything=level in (0.5, 1)
    )
q8 = loaded(made.buckets("Q8"))
jobs["Q8, effort 0.5"] = functools.partial(ours, q8, 0.5, NEW_TOKENS // 8, everything=False)
for bits in (4, 8) if mx.default_device() == mx.gpu else ():
    if not (folder := made.folder / f"mlx-{bits}").exists():
        flags = "--hf-path", made.source, "--mlx-path", folder, "-q", "--q-bits", bits
        run(sys.executable, "-m", "mlx_lm", "convert", *flags)
    jobs[f"MLX {bits}-bit"] = functools.partial(through_mlx_lm, *mlx_lm.load(folder))
rounds = [{name: job() for name, job in jobs.items()} for _ in range(args.rounds)]

print(f"{args.model}; {common.machine()}; tokens/s, the median of {args.rounds}, and the range")
for name in jobs:
    cells = []
    for what in rounds[0][name]:
        found = [each[name][what] for each in rounds]
        cells.append(f"{what} {statistics.median(found):6.1f} ({min(found):.1f}-{max(found):.1f})")
    print(f"{name:28}", *cells, sep="  ")
