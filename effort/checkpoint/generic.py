"""Matching a checkpoint's tensors to the parameters of mlx-lm's class for its family."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping

import numpy as np

from effort.checkpoint import names, sanitizing
from effort.checkpoint.lazy import LazyTensor
from effort.checkpoint.weights import Weight, are_tied
from effort.errors import EffortError
from effort.families import layout, offsets
from effort.families.generic import classes, manifest, quirks
from effort.families.generic.blueprint import Blueprint, Part
from effort.families.values import Config
from effort.io.arrays import F16, Shape, to_float32
from effort.io.tensorfile import DTYPE_NAMES
from effort.io.terminal import listing

_HEAD = re.compile(r"(.*\.)?lm_head\.weight")
_IN_LAYER = re.compile(r"[a-z_.]*\.([0-9]{1,9})\.(?!.*put_m(?:in|ax)$)(.*)")
# How far fp16 may move a value, as a share of the tensor's largest. Rounding fp32 is fine for a
# table. In a vector, such as a router's bias, it can change which expert is chosen.
_TABLE_ERROR, _VECTOR_ERROR = 2**-10, 2**-14
_BAND = 16  # rows of the head that are sampled with one read


def unread(blueprint: Blueprint, where: str) -> Config:
    """The completed config, as far as it can be known without the tensors."""
    return _config(blueprint, blueprint.config["tie_word_embeddings"], {}, where)


def match(
    blueprint: Blueprint, given: Mapping[str, Weight], here: Callable[..., bool], where: str
) -> tuple[Config, dict[str, Weight], list[str]]:
    """The config completed with the tensors' names and types, each slot's weight, and notes.

    `here` tells whether weights are on this machine, so that their values can be looked at.
    """
    found = _fit(blueprint, _without_mtp_layers(blueprint, given), where)
    used = {
        source for weight in found.values() for source in LazyTensor.of(weight.tensor).origins()
    }
    dropped = [weight.source_name for name, weight in given.items() if name not in used]
    _check_dropped(blueprint, given, used, here)

    tied = blueprint.config["tie_word_embeddings"]
    if layout.HEAD in found:
        tied = tied and are_tied(found[layout.HEAD], found[layout.EMBEDDINGS], here)
    elif not tied:
        raise EffortError("the checkpoint has no lm_head.weight, and its embeddings are not tied")

    weights, kinds = {}, {}
    for part in blueprint.parts:
        if part.name == layout.HEAD and tied:
            continue
        weight = found[part.name]
        if part.bucketed and len(part.shape) == 3:
            for expert in range(part.shape[0]):
                one = LazyTensor.of(weight.tensor)[expert]
                weights[layout.expert_name(part.name, expert)] = _named(one, given, part.parameter)
            continue
        weights[part.name] = weight
        if not part.bucketed and part.name != layout.HEAD and here(weight):
            kinds[part.name] = _type_to_store(weight)
    config = _config(blueprint, tied, kinds, where)
    if not tied and here(weights[layout.HEAD]):
        weights[layout.HEAD] = _centred(weights[layout.HEAD], config)
    notes = [_left_out(dropped)] if dropped else []
    return config, weights, [*blueprint.notes, *notes, _dense_share(config)]


def _without_mtp_layers(blueprint: Blueprint, given: Mapping[str, Weight]) -> dict[str, Weight]:
    """Layers for multi-token prediction are numbered after the model's own, and never run."""
    arguments, count = manifest.of(blueprint.config)["arguments"], len(blueprint.graph.layers)
    declared = arguments.get("num_nextn_predict_layers")
    numbers = {name: int(found[1]) for name in given if (found := _IN_LAYER.fullmatch(name))}
    extra = {n for name, n in numbers.items() if n >= count and ".eh_proj." in name}
    last = count + (declared if type(declared) is int else 0)
    extra |= {n for name, n in numbers.items() if count <= n < last and "layers." in name}
    return {name: weight for name, weight in given.items() if numbers.get(name) not in extra}


def _centred(head: Weight, config: Config) -> Weight:
    """The head without the means of its offset columns, which are recorded in `config`.

    A runtime that does not add them again makes the same predictions, unless it caps its logits.
    """
    recorded, (tokens, width) = manifest.of(config), head.tensor.spec.shape
    if quirks.caps_logits(recorded["arguments"]):
        return head
    starts = range(0, tokens, max(tokens * _BAND // offsets.SAMPLED_TOKENS, _BAND))
    sample = np.concatenate([to_float32(head.rows(at, at + _BAND).read()) for at in starts])
    with np.errstate(all="ignore"):  # a NaN is reported when the head is converted
        columns = offsets.columns_of(sample, offsets.SEVERE)
    if not columns:
        return head
    means = np.zeros(width, np.float32)
    means[columns] = sample[:, columns].mean(axis=0, dtype=np.float64)
    recorded["head_means"] = [[column, float(means[column])] for column in columns]
    return Weight(head.source_name, LazyTensor.of(head.tensor) - means)


def _fit(blueprint: Blueprint, given: Mapping[str, Weight], where: str) -> dict[str, Weight]:
    """Each part's weight, by the first spelling of the names that fits. Else blame the nearest."""
    tensors = {name: LazyTensor.of(weight.tensor, name) for name, weight in given.items()}
    kind = blueprint.config["model_type"]
    if blueprint.config["tie_word_embeddings"]:
        tensors = _with_head(tensors, blueprint.parts[-1].shape)
    spare = set(classes.spare_modules(blueprint.graph))
    sanitize = sanitizing.sanitizer(manifest.of(blueprint.config)["arguments"], where)
    failures: list[tuple[float, EffortError]] = []
    for spelled in sanitizing.spellings(tensors):
        # A class that refuses a spelling says more than one that takes it and finds one part.
        nearness = 1.5
        try:
            with classes.blaming(f"mlx-lm's {kind} cannot take this checkpoint's tensors"):
                clean = sanitize(dict(spelled))
                weights = {
                    name: _named(_multiplied(blueprint, name, tensor), given, name)
                    for name, tensor in clean.items()
                    if name.rpartition(".")[0] not in spare
                }
            nearness = sum(part.parameter in weights for part in blueprint.parts)
            head = next((name for name in spelled if _HEAD.fullmatch(name)), None)
            return _place(blueprint, weights, _named(spelled[head], given, head) if head else None)
        except EffortError as error:
            failures.append((nearness, error))
    if not failures:
        raise EffortError("the checkpoint has no tensors of a language model")
    raise max(failures, key=lambda failure: failure[0])[1]


def _multiplied(blueprint: Blueprint, name: str, tensor: LazyTensor) -> LazyTensor:
    arguments = manifest.of(blueprint.config)["arguments"]
    for ending, key in quirks.MISSED_MULTIPLIERS.get(arguments["model_type"], {}).items():
        if name.endswith(ending) and arguments[key] != 1:
            return tensor * arguments[key]
    return tensor


def _with_head(tensors: dict[str, LazyTensor], shape: Shape) -> dict[str, LazyTensor]:
    """Add a tied model's head: the graph is untied, and `sanitize` may change the two apart."""
    tables = [name for name in tensors if tensors[name].shape == shape]
    if len(tables) != 1 or _HEAD.fullmatch(tables[0]):
        return tensors
    wrapper = "language_model." * tables[0].startswith("language_model.")
    return {f"{wrapper}lm_head.weight": tensors[tables[0]]} | tensors


def _check_dropped(
    blueprint: Blueprint, given: Mapping[str, Weight], used: set[str], here: Callable[..., bool]
) -> None:
    """`sanitize` may drop extra layers, or one layer's spare copy, but no working part."""
    kept = {match[2] for name in used if (match := _IN_LAYER.fullmatch(name))}
    for name, weight in given.items():
        match = _IN_LAYER.fullmatch(name)
        if not match or match[2] in kept or int(match[1]) >= len(blueprint.graph.layers):
            continue
        if here(weight) and any(to_float32(values).any() for values in weight.scan()):
            raise EffortError(
                f"mlx-lm's {blueprint.config['model_type']} would leave out the tensor "
                f"{weight.source_name}, which is not zero"
            )


def _place(
    blueprint: Blueprint, weights: dict[str, Weight], stored_head: Weight | None
) -> dict[str, Weight]:
    *others, embeddings, head = blueprint.parts
    # A class without a head of its own may drop a stored one, or leave it under any prefix.
    spare = [name for name in weights if _HEAD.fullmatch(name) and name != head.parameter]
    for candidate in [*map(weights.pop, spare), stored_head]:
        if candidate is not None:
            weights.setdefault(head.parameter, candidate)
    if blueprint.config["tie_word_embeddings"] and head.parameter in weights:
        weights.setdefault(embeddings.parameter, weights[head.parameter])

    found, kind = {}, blueprint.config["model_type"]
    for part in (embeddings, *others, head):
        if part.parameter in weights:
            found[part.name] = weights.pop(part.parameter)
            names.check_shape(found[part.name], part.shape)
        elif part is not head:
            raise EffortError(
                f"the checkpoint has no {part.parameter}, which mlx-lm's {kind} needs"
            )
    for weight in weights.values():
        raise EffortError(f"mlx-lm's {kind} has no place for the tensor {weight.source_name}")
    return found


def _named(tensor: LazyTensor, given: Mapping[str, Weight], otherwise: str) -> Weight:
    """Messages name a tensor as the checkpoint does."""
    origins = tensor.origins()
    return Weight(given[origins[0]].source_name if origins else otherwise, tensor)


def _type_to_store(weight: Weight) -> str:
    dtype, shape = weight.tensor.spec
    if dtype == F16:
        return "F16"
    largest = error = 0.0
    with np.errstate(over="ignore", invalid="ignore"):
        for values in map(to_float32, weight.scan()):
            largest = max(largest, values.max(), -values.min())
            if values.size == weight.tensor.spec.nbytes // dtype.itemsize:  # small: look at all
                error = np.abs(values.astype(F16) - values).max()
        error = max(error, abs(np.float32(largest).astype(F16) - largest))
    fits = error <= largest * (_TABLE_ERROR if len(shape) > 1 else _VECTOR_ERROR)
    return "F16" if fits else DTYPE_NAMES[dtype]


def _config(blueprint: Blueprint, tied: bool, kinds: Mapping[str, str], where: str) -> Config:
    def entry(part: Part) -> list[object]:
        kind = manifest.MATRIX if part.bucketed else kinds.get(part.name, "F16")
        return [part.name, kind, list(part.shape)]

    *others, embeddings, head = blueprint.parts
    shards: list[list[object]] = [[] for _ in blueprint.graph.layers]
    ends = [embeddings] if tied else [embeddings, head]
    for part in [*ends, *sorted(others, key=lambda part: part.bucketed)]:
        shards[part.layer].append(entry(part))
    recorded = {**manifest.of(blueprint.config), "tensors": shards}
    config = blueprint.config | {"tie_word_embeddings": tied, manifest.KEY: recorded}
    manifest.check(config, where)
    return config


def _dense_share(config: Config) -> str:
    sizes = [(math.prod(slot.shape), slot.bucketed) for slot in layout.slots(config)]
    dense = sum(size for size, bucketed in sizes if not bucketed)
    if not config["tie_word_embeddings"]:  # the head becomes a matrix
        dense -= config["vocab_size"] * config["hidden_size"]
    share = dense / sum(size for size, _ in sizes)
    return f"{share:.1%} of the weights stay dense: embeddings, norms, routers and small matrices"


def _left_out(dropped: list[str]) -> str:
    groups = sorted({".".join(name.split(".")[:3]) for name in dropped})
    return f"left out {len(dropped)} tensors that mlx-lm does not use: {listing(groups, 4)}"
