"""KL divergence of any files over the three texts of docs/quality.md, decoded and run in fp32.

python benchmarks/judging.py --reference SOURCE --work DIR --text FILE --code FILE... --model M...

Each M is a bucket folder, an MLX folder, a GGUF file or a checkpoint. The reference's predictions
are cached in the work folder, so it runs once for any number of commands.
"""

import argparse
import json
import statistics
from pathlib import Path

import numpy as np

from effort.checkpoint import Checkpoint, open_checkpoint
from effort.io import files, sources
from effort.io.tensorfile import Digest
from effort.quality.subjects import Subject
from effort.quantize import divergence, text
from effort.text.tokenizer import load_tokenizer

TEXTS = ("WikiText", "code", "chat")
CHATS = Path(__file__).with_name("chats.jsonl")  # model-written, and not by the calibration's model
divergence.BATCH_TOKENS = 4096  # so that each matrix is decoded once


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--code", type=Path, nargs="+", required=True, metavar="FILE", help="to measure on")
    add("--windows", type=int, default=4, help="of each text: at most 4")
    add("--window", type=int, default=256, help="tokens in each: at most 512")
    add("--system", help="for the chats, where a template's own would fill their windows")


class Truth:
    """The unchanged model's predictions, cached in the work folder."""

    def __init__(self, source: Checkpoint, tokenizer, args: argparse.Namespace) -> None:
        windows = measuring_windows(tokenizer, args)
        key = Digest(str(source.folder.path.resolve()).encode() + windows.tobytes()).hexdigest()
        folder = args.work / f"predictions {key[:8]}"
        folder.mkdir(parents=True, exist_ok=True)
        self._judge = divergence.Judge(source, windows, folder)

    def figures(self, path: Path | str) -> dict[str, float]:
        """`kl` is the geometric mean over the texts."""
        verdict = self._judge.verdict(divergence.open_model(path))
        by_text = np.reshape(verdict.window_kls, (len(TEXTS), -1)).mean(axis=1).tolist()
        kl = statistics.geometric_mean(by_text) if min(by_text) > 0 else 0.0
        return {"kl": kl, **dict(zip(TEXTS, by_text, strict=True)), "top1": verdict.top1}


def measuring_windows(tokenizer, args: argparse.Namespace) -> np.ndarray:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", nargs="+", required=True)
    add("--reference", required=True, metavar="SOURCE")
    add("--work", type=Path, required=True, metavar="DIR")
    add("--text", type=Path, required=True, metavar="FILE", help="WikiText-2's validation text")
    add_arguments(parser)
    args = parser.parse_args()
    source = open_checkpoint(sources.locate(args.reference)).fetched()
    truth = Truth(source, load_tokenizer(source.folder, source.config), args)
    for name in args.model:
        size = Subject(name, divergence.open_model(name)).size
        print(json.dumps({"model": name, "bytes": size} | truth.figures(name)), flush=True)


if __name__ == "__main__":
    main()
