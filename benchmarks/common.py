"""What the benchmarks share: the machine, honest timing, and random checkpoints of real shapes."""

import contextlib
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from effort import store
from effort.backends.metal.table import KERNELS
from effort.checkpoint import open_checkpoint
from effort.families import config, layout
from effort.formats import Format
from effort.io import sources, tensorfile
from effort.io.arrays import BF16, Shape, Spec, Tensors, cut_to_bf16

SMOLLM2 = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
EFFORT = [sys.executable, "-m", "effort"]
CORES = os.cpu_count() or 1
THREADS = int(os.environ.get("EFFORT_THREADS") or CORES)  # a peer gets as many as effort

# A child's peak memory starts from its parent's, so a small process does the launching.
_LAUNCHER = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(f"\\n{time.perf_counter() - start} {usage.ru_maxrss}")
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Run(NamedTuple):
    seconds: float
    peak: int  # resident bytes, mapped pages included
    output: str


def machine() -> str:
    from llvmlite.binding import get_host_cpu_name

    return f"{platform.system()} {platform.machine()}, {CORES} cores ({get_host_cpu_name()})"


def run(*command: object, **environment: str) -> Run:
    os.sync()  # or this run would pay for writing the last one's files
    done = subprocess.run(
        [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)],
        capture_output=True,
        text=True,
        errors="replace",
        env=os.environ | environment,
    )
    if done.returncode:
        raise SystemExit(f"{command} failed:\n{done.stderr[-2000:]}")
    output, _, measured = done.stdout.rstrip().rpartition("\n")
    seconds, peak = measured.split()
    return Run(float(seconds), int(peak) * (1 if sys.platform == "darwin" else 1024), output)


def medians(
    jobs: Mapping[str, Callable[[], object]], rounds: int, rest: float = 0
) -> dict[str, float]:
    """Seconds for each job, interleaved, after one warm-up. `rest` lets spinning threads sleep."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            time.sleep(rest)
            start = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


@contextlib.contextmanager
def workspace() -> Iterator[Path]:
    """Under the current folder, since the temporary one may be in memory."""
    with tempfile.TemporaryDirectory(prefix=".benchmark-", dir=".") as folder:
        yield Path(folder).resolve()


def local(model: str) -> Path:
    """A checkpoint's folder, with its weights and tokenizer here."""
    checkpoint = open_checkpoint(sources.locate(model)).fetched()
    for name in checkpoint.folder.names:
        if name.endswith((".json", ".txt", ".model")):
            checkpoint.folder.fetch(name)
    return checkpoint.folder.path


def random_bf16(shape: Shape, seed: int = 0) -> np.ndarray:
    return cut_to_bf16(np.random.default_rng(seed).standard_normal(shape, np.float32) * 0.02)


def random_checkpoint(folder: Path, family: str, layers: int, **changes: int) -> Path:
    """Mistral-7B's or Mixtral-8x7B's shapes. Each tensor is another stretch of one random pool."""
    settings = config.complete({"model_type": family, "num_hidden_layers": layers, **changes}, "")
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(settings))
    pool = random_bf16((settings["vocab_size"] * settings["hidden_size"] + (1 << 26),))
    starts = np.random.default_rng(0)
    for layer in range(layers):
        specs = {s.hf_name: Spec(BF16, s.shape) for s in layout.layer_slots(settings, layer)}
        path = folder / f"model-{layer + 1:05}-of-{layers:05}.safetensors"
        with tensorfile.Writer(path, specs, {}) as writer:
            for name, spec in specs.items():
                start = starts.integers(len(pool) - spec.nbytes // 2)
                writer.append(name, pool[start : start + spec.nbytes // 2])
    return folder


def check_columns(weights: np.ndarray, tensors: Tensors, fmt: Format) -> None:
    """Some columns of a result, byte for byte against the reference."""
    KERNELS[fmt].spot_check(weights, fmt, tensors, np.random.default_rng(0))


def check_conversion(source: Path, index: Path) -> None:
    """Every checksum, and the last layer's matrices against the reference."""
    run(*EFFORT, "verify", index)
    checkpoint, opened = open_checkpoint(sources.locate(source)), store.open_store(index)
    for slot in layout.layer_slots(opened.config, opened.config["num_hidden_layers"] - 1)[-7:]:
        matrix = opened.matrix(slot)
        check_columns(checkpoint.weights[slot.name].read(), matrix.tensors, matrix.format)
