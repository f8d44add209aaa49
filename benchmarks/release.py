"""This checkout beside another, such as the last release: logits and greedy replies, or speed.

python benchmarks/release.py --other CHECKOUT [--time] FOLDER...
"""

import argparse
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

PROMPT = "The quick brown fox jumps over the lazy dog, and then the fox rests by the river. "
_engine = None


def enter(checkout):
    sys.path[:0] = [str(checkout), str(checkout / "benchmarks")]


def answers(folder, level, forced=None):
    """A greedy reply's tokens, and the log-probabilities at each step of it or of `forced`."""
    import mlx.core as mx
    from mlx_lm.models.cache import make_prompt_cache

    import effort

    model, tokenizer = effort.load(folder, level)
    cache, prompt, tokens, rows = make_prompt_cache(model), tokenizer.encode(PROMPT * 2), [], []
    model.prefill(prompt[:-1], cache)
    for step in range(24):
        last = (forced or tokens)[step - 1] if step else prompt[-1]
        logits = model(mx.array([[last]]), cache)[0, 0]
        rows.append(np.array(logits - mx.logsumexp(logits), np.float64))
        tokens.append(int(rows[-1].argmax()))
    return tokens, np.array(rows)


def speeds(folder):
    global _engine
    import replies

    import effort

    _engine = _engine or replies.generator(*effort.load(folder))
    found = {f"reply at effort {e}": replies.reply_speed(_engine, e, 32) for e in (1.0, 0.5)}
    return found | {"prompt": replies.prompt_speed(_engine, 256)}


def compare(folder, theirs, ours):
    for level in (1.0, 0.5):
        want, truth = theirs.submit(answers, folder, level).result()
        got, found = ours.submit(answers, folder, level, want).result()
        kl, same = (np.exp(truth) * (truth - found)).sum(axis=1).mean(), np.equal(got, want).sum()
        print(f"{folder} at effort {level}: KL {kl:.1e}, {same} of {len(want)} tokens the same")


def time_both(folder, theirs, ours):
    rounds = [[each.submit(speeds, folder).result() for each in (theirs, ours)] for _ in range(5)]
    for name in rounds[0][0]:
        old, new = (statistics.median(found[side][name] for found in rounds) for side in (0, 1))
        print(f"{name}: {old:.1f} tokens/s there, {new:.1f} here: {new / old:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--other", type=Path, required=True)
    parser.add_argument("--time", action="store_true", help="of the first folder")
    parser.add_argument("folders", nargs="+")
    args = parser.parse_args()
    fresh, checkouts = multiprocessing.get_context("spawn"), (args.other, Path(__file__).parents[1])
    workers = [ProcessPoolExecutor(1, fresh, enter, (each.resolve(),)) for each in checkouts]
    for folder in args.folders[: 1 if args.time else None]:
        (time_both if args.time else compare)(folder, *workers)
