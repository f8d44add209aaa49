"""llama.cpp as the peer: its programs, and its quantizations with an importance matrix."""

import argparse
from pathlib import Path

import common
from common import EFFORT, run

from effort.io import files

K_QUANTS = ("Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K")
CALIBRATION_CHUNKS = 16  # of 512 tokens


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default=common.SMOLLM2)
    summary = "the bin folder of a llama.cpp built for this CPU: see docs/performance.md"
    add("--llama-cpp", type=Path, required=True, metavar="DIR", help=summary)
    summary = "a folder for the converted models, which later runs use again"
    add("--work", type=Path, required=True, metavar="DIR", help=summary)
    summary = "WikiText-2: quality is measured on its start, and llama.cpp calibrates on its middle"
    add("--text", type=Path, required=True, help=summary)


class Files:
    """One model in every form that is compared. Each is made when it is first asked for."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.source, self.programs, self._text = common.local(args.model), args.llama_cpp, args.text
        self.folder = args.work / Path(args.model).name
        self.folder.mkdir(parents=True, exist_ok=True)

    def buckets(self, kind: str) -> Path:
        out = self.folder / kind
        run(*EFFORT, "convert", "--model", self.source, "--out", out, f"--{kind.lower()}")
        return out

    def gguf(self, kind: str) -> Path:
        path = self.folder / f"{kind}.gguf"
        if path.exists():
            return path
        partial = self.folder / "partial.gguf"
        if kind == "F16":
            run(
                *EFFORT,
                "export",
                "--model",
                self.source,
                "--format",
                "gguf",
                "--dtype",
                "f16",
                "--out",
                path,
            )
            return path
        if kind == "importance":
            text, calibration = files.read_text(self._text), self.folder / "calibration.txt"
            calibration.write_text(text[len(text) // 2 :], encoding="utf-8")
            flags = "-f", calibration, "-c", 512, "--chunks", CALIBRATION_CHUNKS, "--no-ppl"
            run(self.programs / "llama-imatrix", "-m", self.gguf("F16"), *flags, "-o", partial)
        else:
            matrix = ("--imatrix", self.gguf("importance")) if kind in K_QUANTS else ()
            run(self.programs / "llama-quantize", *matrix, self.gguf("F16"), partial, kind)
        return partial.rename(path)
