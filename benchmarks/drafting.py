"""Self-drafting: the share of drafts accepted, and tokens per second beside no drafting.

python benchmarks/drafting.py [--model SOURCE] [--format planes] [--tokens 96] [--rounds 3]
"""

import argparse
import itertools
import os
import statistics

import common
import replies
from common import EFFORT, run

import effort
from effort.runtime.engine import Engine, Settings
from effort.runtime.engine.prompts import PromptCache

PROMPTS = (
    "Explain why the sky is blue.",
    "Write a Python function that merges two sorted lists.",
    "Write a short story about a lighthouse keeper.",
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default=common.SMOLLM2)
parser.add_argument("--format", choices=("planes", "q8", "fp16"), default="planes")
parser.add_argument("--draft-efforts", type=float, nargs="+", default=[0.25, 0.375])
parser.add_argument("--draft-tokens", type=int, nargs="+", default=[3])
parser.add_argument("--tokens", type=int, default=96)
parser.add_argument("--rounds", type=int, default=3)
args = parser.parse_args()


def measure(draft_effort, draft_tokens):
    """Greedy, at effort 1. The texts, the share accepted and tokens per second."""
    engine.draft_effort = draft_effort
    settings = Settings(1.0, args.tokens, draft_tokens=draft_tokens)
    texts, outcomes = zip(*(replies.reply(engine, p, settings) for p in prompts), strict=True)

    def total(name):
        return sum(getattr(outcome, name) for outcome in outcomes)

    accepted = total("accepted") / max(total("drafted"), 1)
    return texts, accepted, total("tokens") / total("reply_seconds")


with common.workspace() as work:
    source = common.local(args.model)
    run(*EFFORT, "convert", "--model", source, "--out", work / "buckets", f"--{args.format}")
    model, tokenizer = effort.load(work / "buckets")
    engine = Engine(model, tokenizer, model.context, prompt_cache=PromptCache(1e9, 8))
    engine.warm_up(print)
    prompts = [
        tokenizer.apply_chat_template([{"role": "user", "content": p}], add_generation_prompt=True)
        for p in PROMPTS
    ]
    ways = [(None, 0), *itertools.product(args.draft_efforts, args.draft_tokens)]
    rounds = [{way: measure(*way) for way in ways} for _ in range(args.rounds)]

plain = rounds[0][ways[0]][0]
rates = {way: statistics.median(found[way][2] for found in rounds) for way in ways}
print(f"{args.model} as {args.format}; {common.machine()}; up to {args.tokens} tokens per reply")
print(f"{'draft effort':14}{'drafts':>7}{'accepted':>10}{'tokens/s':>10}{'x plain':>9}   same text")
for way in ways:
    texts, accepted, _ = rounds[0][way]
    same = [len(os.path.commonprefix(pair)) for pair in zip(texts, plain, strict=True)]  # noqa: RUF071
    agreed = "yes" if texts == plain else f"for {same} of {list(map(len, plain))} characters"
    figures = f"{accepted:10.0%}{rates[way]:10.1f}{rates[way] / rates[ways[0]]:9.2f}"
    print(f"{way[0] or 'none':<14}{way[1]:7}{figures}   {agreed}")
