"""Fits beside llama.cpp's quantizations of the same size, from the same calibration tokens.

python benchmarks/fitting.py --llama-cpp DIR --work DIR --text FILE --code FILE [--model SOURCE]

Every file and figure is kept in the work folder, so a run that is stopped carries on from there.
So is each step's CPU time. --time measures only time and peak memory, for one size alone.
"""

import argparse
import contextlib
import itertools
import json
import math
import os
import re
import shutil
import statistics
import subprocess
import time
from pathlib import Path
from unittest import mock

import common
import gguf
import judging
import numpy as np
import peers
from common import EFFORT, run

from effort.backends import choose_encoder
from effort.checkpoint import open_checkpoint
from effort.io import files, sources
from effort.io.progress import Progress
from effort.io.tensorfile import Digest
from effort.pipeline import fitting
from effort.pipeline.sizes import Sizes
from effort.quantize import coding, text
from effort.text.tokenizer import load_tokenizer

KINDS = ("IQ4_XS", "IQ3_XXS", "Q4_K_M", "Q3_K_M", "IQ2_M")
TEXTS = ("WikiText", "code", "chat")
CHATS = Path(__file__).with_name("chats.jsonl")  # model-written, and not by the calibration's model
WINDOW = 512
PLANNED = re.compile(r"(\S+)\.weight +- \[([\d, ]+)\].* -> .*\((\w+)\)")

parser = argparse.ArgumentParser(description=__doc__)
peers.add_arguments(parser)
add = parser.add_argument
add("--code", type=Path, nargs="+", required=True, metavar="FILE", help="source code to measure on")
add("--kinds", nargs="*", default=KINDS, help="llama.cpp's, each of which a fit is matched to")
add("--windows", type=int, default=4, help="of each text: at most 4")
add("--window", type=int, default=256, help="tokens in each: at most 512")
add("--system", help="for the measured chats, where a template's own would fill their windows")
add("--calibration-tokens", type=int, help="default: as many as a fit takes")
add("--gguf", type=Path, help="the model in 16 bits, if `effort export` does not know its family")
add("--only", choices=("llama.cpp", "fit"), help="measure one side alone")
add("--time", action="store_true", help="time one fit, and llama.cpp's two steps to the first kind")
args = parser.parse_args()

made = peers.Files(args)
source = open_checkpoint(sources.locate(made.source))
tokenizer, sizes = load_tokenizer(source.folder, source.config), Sizes.of(source.config)
tokens = args.calibration_tokens or sizes.calibration_tokens
calibration = text.windows(None, tokenizer, tokens, WINDOW, print)
folder = made.folder / f"calibration {Digest(calibration.tobytes()).hexdigest()[:8]}"
folder.mkdir(exist_ok=True)


def sixteen_bits() -> Path:
    return args.gguf or made.gguf("F16")


def importance(into: Path) -> common.Run:
    spelled = folder / "calibration.txt"
    ids = [*calibration.ravel().tolist(), *calibration[0].tolist()]  # it may cut a few tokens fewer
    spelled.write_text(tokenizer.decode(ids), encoding="utf-8")
    flags = "-f", spelled, "-c", WINDOW, "--chunks", len(calibration), "--parse-special", "--no-ppl"
    flags += "-t", common.THREADS, "-tb", common.THREADS
    head = () if source.config.get("tie_word_embeddings") else ("--process-output",)
    return run(args.llama_cpp / "llama-imatrix", "-m", sixteen_bits(), *flags, *head, "-o", into)


def quantize(matrix: Path, kind: str, into: Path) -> common.Run:
    given = "--imatrix", matrix, sixteen_bits(), into, kind, common.THREADS
    return run(args.llama_cpp / "llama-quantize", *given)


def record(name: str, key: str, value: object) -> None:
    files.write_atomically(folder / name, files.json_bytes(recorded(name) | {key: value}))
    print(key, value, flush=True)


def recorded(name: str) -> dict:
    return json.loads((folder / name).read_text()) if (folder / name).exists() else {}


@contextlib.contextmanager
def cpu_time(step: str):
    """User and system seconds, which other programs on the machine change least."""
    start = sum(os.times()[:4])
    yield
    record("seconds.json", step, round(sum(os.times()[:4]) - start, 1))


def kept(name: str, make) -> Path:
    if not (folder / name).exists():
        with cpu_time(name):
            make(folder / f"partial {name}")
        (folder / f"partial {name}").rename(folder / name)
    return folder / name


def peer(matrix: Path, kind: str) -> judging.GgufFile:
    path = kept(f"{kind}.gguf", lambda into: quantize(matrix, kind, into))
    file = judging.GgufFile(path, source, args.llama_cpp)
    assert bits_of(sum(map(file.nbytes, sizes.matrices))) == planned_bits(matrix, kind)
    return file


def fit_together(requests: list[fitting.Request]) -> None:
    """The sizes share all but their coding, so its time is kept apart for each."""
    seconds, turns = [0.0] * len(requests), itertools.cycle(range(len(requests)))

    def timed(*arguments, code_band=coding._code_band):
        start = time.process_time()
        coded = code_band(*arguments)
        seconds[next(turns)] += time.process_time() - start
        return coded

    names, encoder = [r.out.name for r in requests], choose_encoder("auto", "fused", print)
    with cpu_time(" and ".join(names)), mock.patch.object(coding, "_code_band", timed):
        fitting.run(source, requests, encoder, Progress(), lambda *_: None, tokens=tokens)
    for name, spent in zip(names, seconds, strict=True):
        record("seconds.json", f"of which coding {name}", round(spent, 1))


def bits_of(size: int) -> float:
    return math.floor(8000 * size / sizes.weights) / 1000


def planned_bits(matrix: Path, kind: str) -> float:
    """Of the layers and head that llama.cpp would write, which for some kinds takes long."""
    given = "--dry-run", "--imatrix", matrix, sixteen_bits(), kind
    plan = subprocess.run([args.llama_cpp / "llama-quantize", *given], capture_output=True)
    found = {}
    for name, shape, stored in PLANNED.findall(
        (plan.stdout + plan.stderr).decode(errors="replace")
    ):
        weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[stored.upper()]]
        found[name] = math.prod(map(int, shape.split(","))) // weights * size
    return bits_of(sum(found.values()) - found["token_embd"] * ("output" in found))


def measuring_windows() -> np.ndarray:
    """Of each text in turn: spread evenly over the prose and the code, and each chat's start."""

    def spread(words: str) -> list[list[int]]:
        ids = tokenizer.encode(words, add_special_tokens=False)
        starts = np.linspace(0, len(ids) - args.window, args.windows + 2).astype(int)[1:-1]
        return [ids[start : start + args.window] for start in starts]

    system = [{"role": "system", "content": args.system}] if args.system else []
    chats = [text.encode(system + chat, tokenizer)[: args.window] for chat in text.read(CHATS)]
    prose, code = files.read_text(args.text), "\n".join(map(files.read_text, args.code))
    length = min(map(len, chats))
    return np.array([w[:length] for w in spread(prose) + spread(code) + chats[: args.windows]])


def time_both() -> None:
    """What it makes is kept for the comparison of quality."""
    kind, matrix = args.kinds[0], folder / "importance.gguf"
    sixteen_bits()  # outside the time of any step
    steps = [importance(matrix), quantize(matrix, kind, folder / f"{kind}.gguf")]
    bits, out = planned_bits(matrix, kind), folder / f"fit {kind}"
    flags = "--bits", bits, "--calibration-tokens", tokens, "--out", out
    shutil.rmtree(out, ignore_errors=True)  # or its layers would be kept
    ours = run(*EFFORT, "convert", "--model", made.source, *flags)
    run(*EFFORT, "verify", out)
    print(f"{args.model}, {calibration.size} tokens, {bits} bits, on {common.machine()}")
    for name, done in zip(
        ("llama-imatrix", f"llama-quantize {kind}", "fit"), (*steps, ours), strict=True
    ):
        print(f"{name:24}{done.seconds:8.0f} s{done.peak / 1e9:7.2f} GB")
    print(f"the fit takes {ours.seconds / sum(step.seconds for step in steps):.2f}x the time")


def compare() -> None:
    windows = measuring_windows()
    label = f"windows {Digest(windows.tobytes()).hexdigest()[:8]}"
    truth, figures = judging.Truth(source, windows, made.folder / label), f"{label}.json"

    def measure(name: str, bits: float, stored: judging.Stored) -> None:
        each = np.reshape(truth.divergences(stored), (len(TEXTS), -1))
        by_text = dict(zip(TEXTS, each.mean(axis=1).tolist(), strict=True))
        kl = statistics.geometric_mean(by_text.values())
        found = {"bits": bits, "memory": sizes.memory_at(bits), "kl": kl, **by_text}
        record(figures, name, found | {"windows": each.round(5).tolist()})

    sixteen_bits()  # outside the time of any step
    matrix, results = kept("importance.gguf", importance), recorded(figures)
    bits = {kind: planned_bits(matrix, kind) for kind in args.kinds}
    wanted = [k for k in args.kinds if f"fit {k}" not in results and args.only != "llama.cpp"]
    requests = {kind: fitting.Request(folder / f"fit {kind}", bits[kind]) for kind in wanted}
    if unmade := [r for r in requests.values() if not any(r.out.glob("*.index.json"))]:
        fit_together(unmade)
    for kind in args.kinds:
        if f"llama.cpp {kind}" not in results and args.only != "fit":
            measure(f"llama.cpp {kind}", bits[kind], peer(matrix, kind))
        if kind in requests:
            measure(f"fit {kind}", bits[kind], judging.in_buckets(requests[kind].out))

    results = recorded(figures)
    print(f"{args.model}: {calibration.size} tokens of calibration, figures in {folder / figures}")
    print(f"| Beside | Bits | KL of llama.cpp ({', '.join(TEXTS)}) | KL of the fit | Ratio |")
    for kind in args.kinds:
        theirs, ours = (results.get(f"{side} {kind}") for side in ("llama.cpp", "fit"))
        if theirs and ours:
            cells = kind, f"{bits[kind]:.2f}", cell(theirs), cell(ours)
            print("", *cells, f"{ours['kl'] / theirs['kl']:.2f}", "", sep=" | ")


def cell(result: dict[str, float]) -> str:
    return f"{result['kl']:.4f} ({', '.join(f'{result[name]:.3f}' for name in TEXTS)})"


time_both() if args.time else compare()
