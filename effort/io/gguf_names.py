"""Which files make one GGUF model, and which model is meant where there are several."""

import re
from collections.abc import Iterable

from effort.errors import EffortError
from effort.io.terminal import listing

_PART = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE)
_NO_MODEL = re.compile(r"(.*[/._-])?(mmproj|imatrix)([._-][^/]*)?\.gguf", re.IGNORECASE)
_DRAFT = re.compile(r"(.*[/._-])?(mtp|eagle3|dflash|dspark)-[^/]*")
# Best first. Planes keeps eight bits, so more than Q8_0 would only be a longer download.
_PREFERRED = ("Q8_0", "BF16", "F16", "FP16", "F32", "MXFP4", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0")


def model_of(name: str) -> str:
    """A file's name without its ending, and without its number if it is one part of several."""
    part = _PART.fullmatch(name)
    return part[1] if part else re.sub(r"(?i)\.gguf$", "", name)


def siblings(name: str) -> list[str]:
    """All the files of the model that this one belongs to, by its name."""
    if not (part := _PART.fullmatch(name)):
        return [name]
    return [f"{part[1]}-{n + 1:05}-of-{part[3]}{part[4]}" for n in range(int(part[3]))] or [name]


def parts_of(name: str, present: set[str], where: str) -> list[str]:
    """As `siblings`, each of which must be `present`."""
    names = siblings(name)
    for missing in (each for each in names if each != name and each not in present):
        raise EffortError(f"{where} lacks {missing}, one of the model's {len(names)} parts")
    return names


def models_among(names: Iterable[str]) -> list[str]:
    """One file for each model. A draft for speculative decoding beside one is none."""
    found = [n for n in names if n.lower().endswith(".gguf") and not _NO_MODEL.fullmatch(n)]
    found = [name for name in found if not _DRAFT.fullmatch(name)] or found
    return sorted({model_of(name): name for name in sorted(found, reverse=True)}.values())


def choose(names: Iterable[str], wanted: str | None, where: str) -> str:
    """`wanted` is a file's name, or a tag at its end such as Q4_K_M."""
    names = set(names)
    if wanted in names:
        return wanted
    models = models_among(names)
    if not models:
        raise EffortError(f"{where} has no GGUF file")
    if len(models) == 1 and wanted is None:
        return models[0]
    for tag in _PREFERRED if wanted is None else [wanted]:
        ending = re.compile(rf"(.*[/._-])?{re.escape(tag)}", re.IGNORECASE)
        tagged = [name for name in models if ending.fullmatch(model_of(name))]
        if len(tagged) == 1:
            return tagged[0]
        if tagged:
            models = tagged
            break
    problem = "several GGUF files" if tagged or wanted is None else f"no {wanted}"
    raise EffortError(
        f"{where} has {problem}: name one, as in {where}/{models[0]}. It has {listing(models)}"
    )
