"""Running llama.cpp's own programs on an exported file."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest


def call(program, *arguments):
    if not shutil.which(program):
        pytest.skip(f"{program} is not on PATH")
    command = [program, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def tokenize(model, text):
    path = model.with_suffix(".txt")
    path.write_bytes(text.encode())
    done = call("llama-tokenize", "-m", model, "-f", path, "--ids", "--no-escape")
    return json.loads(done.stdout.splitlines()[-1])


def chat_tokens(model, system, user):
    """Through llama.cpp's own Jinja engine."""
    done = call(
        "llama-completion", "-m", model, "--jinja", "-sys", system, "-p", user, "--single-turn",
        "-n", 1, "-t", 1, "--no-warmup", "--verbose-prompt",
    )  # fmt: skip
    return [int(number) for number in re.findall(r" ([0-9]+) -> '", done.stderr)]


def last_logits(model, text):
    """The prompt's tokens, and the logits that follow them."""
    folder = model.with_suffix(".logits")
    call(
        "llama-debug", "-m", model, "-p", text, "-t", 1, "-c", 256, "--no-warmup",
        "--save-logits", "--logits-output-dir", folder,
    )  # fmt: skip
    stem = folder / f"llamacpp-{model.stem}"
    return np.fromfile(f"{stem}-tokens.bin", "<i4").tolist(), np.fromfile(f"{stem}.bin", "<f4")


def perplexity(model, text, context):
    """Over the second half of each window of `context` tokens."""
    path = model.with_suffix(".txt")
    path.write_bytes(text.encode())
    done = call("llama-perplexity", "-m", model, "-f", path, "-c", context, "-b", context, "-t", 1)
    return float(re.search(r"Final estimate: PPL = ([0-9.]+)", done.stdout + done.stderr)[1])
