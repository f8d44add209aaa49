"""Try every text family that both transformers and mlx-lm know, as a tiny random model.

    python benchmarks/families.py [FAMILY ...]

Each must match transformers, at once and a token at a time, or be refused with its cause. The
exit status is 1 if one is silently wrong. It needs the `dev` extra, and prints a Markdown table.
"""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path

import mlx.core as mx
import numpy as np
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parent.parent))

from effort import EffortError, store
from effort.checkpoint import open_checkpoint
from effort.convert import convert
from effort.io.folders import Folder
from effort.models.generic import classes
from effort.runtime import dense
from effort.runtime.loading import load_buckets
from tests import models, tiny

BOUND = 0.004
EXACT = 2e-4  # for the graph alone, which Planes' own error would hide
TOKENS = np.random.default_rng(0).integers(3, 320, (1, 24))
MOST_PARAMETERS = 50e6

# What makes a family's tiny model whole, where shrinking its defaults is not enough.
MLA = {"num_key_value_heads": 4}
SETTINGS: dict[str, dict] = {}


def families() -> list[str]:
    from transformers.models.auto import modeling_auto as auto

    text = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return sorted(kind for kind in text if kind == "ministral" or classes.module_name(kind))


def divergence(want: np.ndarray, model) -> float:
    """The worse of the whole prompt at once, and its second half through the cache."""
    cache, half = model.make_cache(), TOKENS.shape[1] // 2
    model.prefill(TOKENS[0, :half].tolist(), cache)
    steps = [model(mx.array([[token]]), cache=cache) for token in TOKENS[0, half:].tolist()]
    stepped = models.kl(want[:, half:], np.array(mx.concatenate(steps, axis=1)))
    return float(np.max([models.kl(want, np.array(model(mx.array(TOKENS)))), stepped]))


def attempt(family: str, folder: Path) -> tuple[str, str]:
    try:
        config = tiny.config_of(family, **SETTINGS.get(family, {}))
        with torch.device("meta"):
            if (size := tiny.build(config).num_parameters()) > MOST_PARAMETERS:
                return "not built", f"{size} parameters"
        tiny.build(config).save_pretrained(folder)
        models.save_tokenizer(folder)
        want = tiny.logits_of(folder, TOKENS)
    except Exception as error:
        return "not built", f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
    try:
        index = convert(folder, folder / "out", planes=True, quiet=True)[0]
    except EffortError as error:
        return "refused", str(error).replace(f"{folder}/config.json: ", "")
    exact = divergence(want, dense.unchanged(open_checkpoint(Folder(folder))))
    planes = divergence(want, load_buckets(store.open_store(index), None, "auto"))
    verdict = "matches" if exact < EXACT and planes < BOUND else "WRONG"
    return verdict, f"{exact:.0e}, {planes:.4f}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("family", nargs="*", help="default: all")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print("| Family | Result | KL unconverted and in Planes, or the cause |\n|---|---|---|")
    verdicts = []
    for family in parser.parse_args().family or families():
        with tempfile.TemporaryDirectory() as folder:
            try:
                verdict, detail = attempt(family, Path(folder))
            except Exception as error:
                verdict, detail = "WRONG", f"{error!r:.300}"
        verdicts.append(verdict)
        print(f"| `{family}` | {verdict} | {detail} |", flush=True)
    return "WRONG" in verdicts


if __name__ == "__main__":
    sys.exit(main())
