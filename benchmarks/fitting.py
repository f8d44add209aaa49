"""Fits beside llama.cpp's and mlx-lm's quantizations of the same size.

python benchmarks/fitting.py --llama-cpp DIR --work DIR --text FILE --code FILE [--time] [PAIR ...]

A pair such as `gguf:Q4_K_M`, `buckets:IQ4_XS` or `mlx:MLX-4` is a format to fit, and the peer whose
size it gets. llama.cpp calibrates on the fit's tokens. Files and figures are kept in the work
folder, so a stopped run carries on. With --time every file is made anew, and timed; pairs joined by
`+` are then fitted in one run.
"""

import argparse
import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import common
import gguf
import judging
import peers
from common import EFFORT, run

from effort.backends import choose_encoder
from effort.checkpoint import open_checkpoint
from effort.io import files, sources
from effort.io.progress import Progress
from effort.pipeline import fitting
from effort.pipeline.sizes import Sizes
from effort.pipeline.standard import parameters
from effort.quantize import text
from effort.text.tokenizer import load_tokenizer

WINDOW = 512
PLANNED = re.compile(r"(\S+)\.weight +- \[([\d, ]+)\].* -> .*\((\w+)\)")

parser = argparse.ArgumentParser(description=__doc__)
peers.add_arguments(parser)
judging.add_arguments(parser)
add = parser.add_argument
add("pairs", nargs="*", default=["buckets:Q4_K_M", "gguf:Q4_K_M", "mlx:MLX-4"])
add("--calibration-tokens", type=int, help="default: as many as a fit takes")
add("--time", action="store_true", help="measure time and peak memory, and not KL")
args = parser.parse_args()

made = peers.Files(args)
source = open_checkpoint(sources.locate(made.source))
tokenizer, sizes = load_tokenizer(source.folder, source.config), Sizes.of(source.config)
tokens = args.calibration_tokens or sizes.calibration_tokens
folder = made.folder / f"{tokens} tokens"
folder.mkdir(exist_ok=True)
fresh: set[Path] = set()


def timed(name: str, *command: object) -> None:
    done = run(*command)
    (folder / f"{name}.log").write_text(done.output)
    if args.time:
        print(f"{name:48}{done.seconds:8.0f} s{done.peak / 1e9:7.2f} GB", flush=True)


def kept(name: str, command) -> Path:
    """`command` takes the path to write."""
    path, partial = folder / name, folder / f"partial {name}"
    if not path.exists() or (args.time and path not in fresh):
        shutil.rmtree(partial, ignore_errors=True)
        timed(name, *command(partial))
        shutil.rmtree(path, ignore_errors=True)
        fresh.add(partial.rename(path))
    return path


def importance() -> Path:
    windows, spelled = text.windows(None, tokenizer, tokens, WINDOW, print), folder / "text.txt"
    ids = [*windows.ravel().tolist(), *windows[0].tolist()]  # it may cut a few tokens fewer
    spelled.write_text(tokenizer.decode(ids), encoding="utf-8")
    flags = "-f", spelled, "-c", WINDOW, "--chunks", len(windows), "--parse-special", "--no-ppl"
    flags += "-t", common.THREADS, "-tb", common.THREADS, "-m", made.gguf("F16")
    flags += () if source.config.get("tie_word_embeddings") else ("--process-output",)
    return kept("importance.gguf", lambda to: (args.llama_cpp / "llama-imatrix", *flags, "-o", to))


def kept_importance() -> Path:
    """Where it is not being timed."""
    return path if (path := folder / "importance.gguf").exists() else importance()


def quantizing(*flags: object, matrix: Path) -> tuple[object, ...]:
    return args.llama_cpp / "llama-quantize", *flags, "--imatrix", matrix, made.gguf("F16")


def peer(kind: str) -> Path:
    if not kind.startswith("MLX-"):
        command = quantizing(matrix=importance())
        return kept(f"{kind}.gguf", lambda to: (*command, to.resolve(), kind, common.THREADS))
    command = sys.executable, "-m", "mlx_lm", "convert", "--hf-path", made.source, "-q"
    return kept(kind, lambda to: (*command, "--q-bits", kind[4:], "--mlx-path", to))


def size_of(path: Path) -> int:
    return sum(each.stat().st_size for each in (path.iterdir() if path.is_dir() else [path]))


def matrix_bits(kind: str) -> float:
    """Of the layers and head that llama.cpp would write: buckets do not load their embeddings."""
    command = quantizing("--dry-run", matrix=kept_importance())
    plan = subprocess.run([*command, kind], capture_output=True, errors="replace")
    found = {}
    for name, shape, stored in PLANNED.findall(plan.stdout + plan.stderr):
        weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[stored.upper()]]
        found[name] = math.prod(map(int, shape.split(","))) // weights * size
    size = sum(found.values()) - found["token_embd"] * ("output" in found)
    return math.floor(8000 * size / sizes.weights) / 1000


def request(pair: str) -> fitting.Request:
    fmt, kind = pair.split(":")
    size = {"bits": matrix_bits(kind)} if fmt == "buckets" else {"memory": size_of(peer(kind))}
    return fitting.Request(folder / f"{fmt} {kind}", format=fmt, **size)


def time_fit(pairs: list[str]) -> None:
    """Through the command, as a whole process. Several must be of one format."""
    if len(pairs) == 1:
        peer(pairs[0].split(":")[1])
    requests, out = list(map(request, pairs)), folder / "timed"
    flag, values = (
        ("--bits", [r.bits for r in requests])
        if requests[0].bits
        else ("--memory", [r.memory for r in requests])
    )
    flags = "--format", requests[0].format, flag, *values, "--calibration-tokens", tokens
    shutil.rmtree(out, ignore_errors=True)
    timed(" and ".join(pairs), *EFFORT, "convert", "--model", made.source, "--out", out, *flags)
    results = re.findall(r"^ready: (.*)", (folder / f"{' and '.join(pairs)}.log").read_text(), re.M)
    for each, result in zip(requests, map(Path, results), strict=True):
        shutil.rmtree(each.out, ignore_errors=True)
        (result if result.is_dir() else result.parent).rename(each.out)


def is_made(out: Path) -> bool:
    return any(out.glob("*.index.json")) or any(out.glob("*.gguf"))


def compare(pairs: list[str]) -> None:
    def figures() -> dict:
        """Read anew each time, so that several runs can share the folder."""
        path = folder / "figures.json"
        return json.loads(path.read_text()) if path.exists() else {}

    requests = {pair: request(pair) for pair in pairs if pair not in figures()}
    if unmade := [r for r in requests.values() if not is_made(r.out)]:
        given = choose_encoder("auto", "fused", print), Progress(), lambda *_: None
        with mock.patch.object(fitting.Fitting, "_judge"):  # they are measured below
            fitting.run(source, unmade, *given, tokens=tokens)
    truth = judging.Truth(source, tokenizer, args)

    def measured(name: str, locate) -> dict:
        if name not in figures():
            path = locate()
            bits = requests[name].bits if name in requests else None
            size = sizes.memory_at(bits) if bits else size_of(path)
            found = {"bytes": size, "bits": 8 * size / parameters(source)}
            found |= truth.figures(next(path.glob("*.gguf"), path))
            files.write_atomically(
                folder / "figures.json", files.json_bytes(figures() | {name: found})
            )
        return figures()[name]

    def cell(result: dict[str, float]) -> str:
        return f"{result['kl']:.4f} ({', '.join(f'{result[name]:.3f}' for name in judging.TEXTS)})"

    print(f"| Pair | Bits | KL of the peer ({', '.join(judging.TEXTS)}) | KL of the fit | Ratio |")
    for pair in pairs:
        kind = pair.split(":")[1]
        ours = measured(pair, lambda pair=pair: requests[pair].out)
        theirs = measured(kind, lambda kind=kind: peer(kind))
        cells = pair, f"{theirs['bits']:.2f}", cell(theirs), cell(ours)
        print("", *cells, f"{ours['kl'] / theirs['kl']:.2f}", "", sep=" | ", flush=True)


print(f"{args.model}, {tokens} tokens of calibration, on {common.machine()}")
if args.time:
    for together in args.pairs:
        time_fit(together.split("+"))
else:
    compare(args.pairs)
