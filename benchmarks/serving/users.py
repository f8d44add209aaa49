"""The tokens per second of eight users together and of one, beside llama-server with eight slots.

python -m benchmarks.serving.users --model BUCKETS [--llama-cpp DIR --gguf FILE ...]
"""

import argparse
import contextlib
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import common
from benchmarks.serving import servers

TOPICS = (
    "a lighthouse keeper", "the history of bread", "how volcanoes form", "the rules of chess",
    "building a violin", "the life of bees", "sorting algorithms", "a journey to Mars",
)  # fmt: skip
USERS, CONTEXT = len(TOPICS), 256

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", required=True, help=servers.MODEL_HELP)
parser.add_argument("--llama-cpp", type=Path, metavar="DIR", help="the folder of llama-server")
parser.add_argument("--gguf", type=Path, nargs="+", default=[], help="the same model, for it")
parser.add_argument("--efforts", type=float, nargs="+", default=[1, 0.5])
parser.add_argument("--tokens", type=int, default=32, help="of each reply")
parser.add_argument("--rounds", type=int, default=3)
args = parser.parse_args()
if args.gguf and not args.llama_cpp:
    parser.error("--gguf needs --llama-cpp")


def replies(client, fields, users, tokens):
    """Their texts, and the tokens per second of them all."""

    def ask(topic):
        messages = [{"role": "user", "content": f"Write a very long essay about {topic}."}]
        return client.chat.completions.create(
            model="any", messages=messages, temperature=0, max_tokens=tokens, extra_body=fields
        )

    with ThreadPoolExecutor(users) as pool:
        start = time.perf_counter()
        answers = list(pool.map(ask, TOPICS[:users]))
        seconds = time.perf_counter() - start
    if any(answer.usage.completion_tokens != tokens for answer in answers):
        raise SystemExit("a reply ended early: ask for fewer --tokens")
    return [answer.choices[0].message.content for answer in answers], users * tokens / seconds


with contextlib.ExitStack() as stack:
    ours = stack.enter_context(servers.serving(args.model, "--parallel", USERS)).client
    rivals = {f"effort {level:g}": (ours, {"effort": level}) for level in args.efforts}
    for path in args.gguf:
        for attention in ("off", "on"):
            flags = "-m", path, "-np", USERS, "-c", USERS * CONTEXT, "-t", common.THREADS
            peer = servers.started(args.llama_cpp / "llama-server", *flags, "-fa", attention)
            rivals[f"{path.stem}, -fa {attention}"] = stack.enter_context(peer).client, {}

    for rival in rivals.values():
        replies(*rival, USERS, 2)  # each server keeps the prompts, so that replies alone are timed
    rates, alike = {name: [] for name in rivals}, dict.fromkeys(rivals, True)
    for _ in range(args.rounds):
        for name, rival in rivals.items():
            (alone, one), (together, all_) = (replies(*rival, n, args.tokens) for n in (1, USERS))
            alike[name] &= alone[0] == together[0]
            if rival[0] is ours and not alike[name]:
                raise SystemExit(f"at {name} a reply differs in company")
            rates[name].append((one, all_))

print(f"{args.model}; {common.machine()}; tokens/s, the median of {args.rounds}")
print(f"{'':48}{'one':>8}{'eight':>8}{'ratio':>8}  the same reply in company")
for name, rounds in rates.items():
    one, eight = map(statistics.median, zip(*rounds, strict=True))
    print(f"{name:48}{one:8.1f}{eight:8.1f}{eight / one:8.2f}  {'yes' if alike[name] else 'no'}")
