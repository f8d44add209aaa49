"""Whether a tiny checkpoint runs as it does in transformers, at once and a token at a time."""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from effort import EffortError, store
from effort.checkpoint import open_checkpoint
from effort.convert import convert
from effort.io.folders import Folder
from effort.runtime.loading import load_buckets
from effort.runtime.model import dense
from tests import models

TOKENS = np.random.default_rng(0).integers(3, 320, (1, 24))
BOUND = 0.004
EXACT = 2e-5  # for the graph alone, where Planes' own error would hide a small fault
MATCHES, REFUSED, WRONG = "matches", "refused", "WRONG"


class Verdict(NamedTuple):
    word: str
    detail: str  # the mean KL in Planes, or the cause


def judge(folder, want, planes=True):
    """`want` is what transformers makes of `TOKENS`."""
    try:
        exact = np.mean(divergences(want, dense.unchanged(open_checkpoint(Folder(folder)))))
        if not exact < EXACT:
            return Verdict(WRONG, f"{exact:.1e} unconverted")
        if not planes:
            return Verdict(MATCHES, "")
        models.save_tokenizer(folder)
        index = convert(folder, folder / "out", planes=True, quiet=True)[0]
        found = divergences(want, load_buckets(store.open_store(index), None, "auto"))
    except EffortError as error:
        return Verdict(REFUSED, str(error).replace(f"{folder}/config.json: ", ""))
    # A near tie in a random router moves one token by more than the bound allows them all.
    _, at_once, cached = np.split(found, 3)
    worst = max(np.median(found), np.median(cached - at_once))
    return Verdict(MATCHES if worst < BOUND else WRONG, f"{np.mean(found):.4f}")


def divergences(want, model):
    """At each token: of the whole prompt at once, then of its second half through the cache."""
    cache, half = model.make_cache(), TOKENS.shape[1] // 2
    model.prefill(TOKENS[0, :half].tolist(), cache)
    steps = [model(mx.array([[token]]), cache=cache) for token in TOKENS[0, half:].tolist()]
    got = np.array(mx.concatenate([model(mx.array(TOKENS)), *steps], axis=1))
    # Some families scale their logits down so far that any two random models would agree.
    scale = max(1, 0.5 / want.std(axis=-1).mean())
    pairs = scale * np.concatenate([want[0], want[0, half:]]), scale * got[0]
    return np.array(list(map(models.kl, *pairs)))
