"""Compare every family with transformers, as tiny random models, and write `families.md`.

    python benchmarks/families.py [FAMILY ...]

Each must match, or be refused with its cause. The exit status is 1 if one is silently wrong. With
names, only those are tried, and their rows are printed. It needs the `dev` extra.
"""

import argparse
import functools
import re
import sys
import tempfile
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parent.parent))

from effort.families.config import FULL
from effort.families.generic import table
from scripts import write_families
from tests.families import defaults, published, verdicts
from tests.families.verdicts import MATCHES, REFUSED, WRONG, Verdict

PAGE = """\
# Families

`python benchmarks/families.py` writes this page. [Models](../docs/models.md) says what a family is.

Each row is a tiny model **with random weights**, compared with transformers {transformers} on 24
tokens, at once and through the cache, with mlx-lm {mlx_lm}. It matches if its graph is within a KL
of {exact:.5f} before conversion, and its median token within {bound} in Planes at effort 1. The KL
shown is the mean in Planes. It is highest in mixtures of experts, where a near tie in a random
router can send one token to another expert.

## From published configs

The makers' `config.json`, with fewer layers and experts, narrower matrices and shorter windows.
Other settings are as published, but for a few that `tests/families/published.py` names.
Of {published}.

| Model | Family | Result | KL, or the cause |
|---|---|---|---|
{published_rows}

## From transformers' defaults

Of {defaults}.
These verdicts are on what transformers saves: a published checkpoint, in
the layout that mlx-lm's class was written for, may convert where this one does not.
`tests/families/defaults.py` has the settings that some families need besides, such as one expert
for `jamba` and one group for `mamba2`.

Then each scale and switch that transformers reads is changed, and so are the rope and the tying of
the head. Of {varied}.
The last column names those refused, apart from the activation function, which most classes fix.

| Family | Result | KL, or the cause | Refused when changed |
|---|---|---|---|
{default_rows}

## Not compared

transformers lacks these, so mlx-lm's class is their only definition:

{unchecked}
"""


def attempt(save: Callable[..., np.ndarray], name: str, planes: bool = True) -> Verdict:
    with tempfile.TemporaryDirectory() as folder:
        try:
            want = save(Path(folder), name, verdicts.TOKENS)
            assert np.isfinite(want).all(), "its logits are not finite"
        except Exception as error:
            return Verdict("not built", f"{type(error).__name__}: {error}")
        try:
            return verdicts.judge(Path(folder), want, planes)
        except Exception as error:
            return Verdict(WRONG, repr(error))


def variations(family: str) -> dict:
    """Another value for each number or switch that transformers' model reads."""
    config = defaults.config_of(family).get_text_config()
    read, found = write_families.transformers_source(type(config)).read, {}
    for key, value in config.to_dict().items():
        if key not in read or re.search("bias|drop|init|_loss|output_|cache|kernel|return", key):
            continue
        if isinstance(value, bool):
            found[key] = not value
        elif isinstance(value, float):
            found[key] = 0.05 if "eps" in key else 1.7 * value or 0.3
        elif "_act" in key and isinstance(value, str):
            found[key] = "relu"
        elif value is None and re.search("clip|softcap", key):
            found[key] = 0.5
        elif isinstance(value, int) and re.search("scal|multiplier|factor|n_group|interval", key):
            found[key] = 2 if value != 2 else 1
        elif key == "sliding_window":
            found[key] = None if value else 8
    found["tie_word_embeddings"] = not getattr(config, "tie_word_embeddings", False)
    if "rope_theta" in (rope := getattr(config, "rope_parameters", None) or {}):
        found["rope_parameters"] = rope | defaults.YARN | {"attention_factor": 1.6}
    elif isinstance(rope.get(FULL), dict):
        found["rope_parameters"] = rope | {
            FULL: rope[FULL] | {"rope_type": "linear", "factor": 8.0}
        }
    return found


def outcomes(family: str, changes: dict) -> Iterator[tuple[str, str]]:
    """For each changed setting. All are tried at once, and apart only to find whom to blame."""
    if not changes:
        return
    word, detail = attempt(functools.partial(defaults.save, **changes), family, planes=False)
    keys = list(changes)
    if word == MATCHES or len(keys) == 1:
        yield from ((key, word) for key in keys)
    elif word == REFUSED and (named := detail.split()[0]) in keys:
        yield named, word
        yield from outcomes(family, {key: changes[key] for key in keys if key != named})
    else:
        for half in (keys[::2], keys[1::2]):
            yield from outcomes(family, {key: changes[key] for key in half})


def published_rows(chosen: list[str], counts: Counter) -> Iterator[str]:
    for name, config in published.CONFIGS.items():
        if not chosen or config["model_type"] in chosen:
            verdict = attempt(published.save, name)
            counts[verdict.word] += 1
            yield row(name, f"`{config['model_type']}`", *verdict)


def default_rows(chosen: list[str], counts: Counter, varied: Counter) -> Iterator[str]:
    for family in chosen or defaults.families():
        verdict = attempt(defaults.save, family)
        counts[verdict.word] += 1
        found = dict(outcomes(family, variations(family))) if verdict.word == MATCHES else {}
        varied.update(word for word in found.values() if word in (MATCHES, REFUSED, WRONG))
        named = [f"`{key}`" for key in found if found[key] == REFUSED and "_act" not in key]
        named += [f"{WRONG}: `{key}`" for key in found if found[key] == WRONG]
        yield row(f"`{family}`", *verdict, ", ".join(named))


def row(*cells: str) -> str:
    line = "| " + " | ".join(f"{' '.join(cell.split()):.200}" for cell in cells) + " |"
    print(line, flush=True)
    return line


def tally(counts: Counter, things: str) -> str:
    parts = [f"{counts[MATCHES]} match", f"{counts[REFUSED]} are refused"]
    parts.append(f"{counts[WRONG]} are silently wrong")
    return f"{counts.total()} {things}, " + ", ".join(parts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("family", nargs="*", help="default: all")
    chosen = parser.parse_args().family
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    of_published, of_defaults, varied = Counter(), Counter(), Counter()
    unchecked = (family.name for family in table.families().values() if not family.reference)
    page = PAGE.format(
        published_rows="\n".join(published_rows(chosen, of_published)),
        default_rows="\n".join(default_rows(chosen, of_defaults, varied)),
        published=tally(of_published, "configs"),
        defaults=tally(of_defaults, "families"),
        varied=tally(varied, "changed settings that transformers could run"),
        unchecked=textwrap.fill(", ".join(f"`{name}`" for name in unchecked), 100),
        transformers=transformers.__version__,
        mlx_lm=version("mlx-lm"),
        exact=verdicts.EXACT,
        bound=verdicts.BOUND,
    )
    if not chosen:
        Path(__file__).with_suffix(".md").write_text(page, "utf-8")
    return bool((of_published + of_defaults + varied)[WRONG])


if __name__ == "__main__":
    sys.exit(main())
