"""A crowd of clients, some bad or impatient, and then one client's speed beside `generate`.

python -m benchmarks.serving.crowd --model BUCKETS [--requests 500] [--clients 16] [--rounds 5]
"""

import argparse
import contextlib
import json
import random
import re
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import openai

from benchmarks import common
from benchmarks.serving.servers import MODEL_HELP, serving

TOPICS = ("tides", "bread", "chess", "volcanoes", "the violin", "bees")
SYSTEM = "You are a patient teacher. Use short words, and give one example from daily life. " * 4
STORY = [{"role": "user", "content": "Write a very long story about a lighthouse keeper."}]
BAD = (
    {"xtc_probability": 1.0, "xtc_threshold": 0.6, "temperature": 1},
    {"effort": 0},
    {"logit_bias": {"1": "nan"}},
    {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
    {"messages": [{"role": "user", "content": "word " * 150_000}]},
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", required=True, help=MODEL_HELP)
parser.add_argument("--requests", type=int, default=500)
parser.add_argument("--clients", type=int, default=16)
parser.add_argument("--rounds", type=int, default=5, help="0 times nothing")
parser.add_argument("--tokens", type=int, default=128, help="of the reply that is timed")
args = parser.parse_args()


def good_request(rng):
    """Chats that share their first turns, so that the prompt cache is used."""
    messages = [{"role": "system", "content": SYSTEM}]
    if rng.random() < 0.5:
        messages += [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]
    messages.append({"role": "user", "content": f"Tell me about {rng.choice(TOPICS)}."})
    sampling = rng.choice([{}, {"temperature": 0.8, "top_p": 0.9, "seed": 1}])
    return {
        "messages": messages,
        "effort": rng.choice([1, 0.5, 0.375]),
        "max_tokens": 16,
    } | sampling


def create(client, fields, stream):
    return client.chat.completions.create(model="", messages=[], stream=stream, extra_body=fields)


def answer(client, fields, stream=False):
    reply = create(client, fields, stream)
    if stream:
        return "".join(chunk.choices[0].delta.content or "" for chunk in reply)
    return reply.choices[0].message.content


def send(client, kind, fields, stream):
    """Whether the request went as it should."""
    if kind == "good":
        return answer(client, fields, stream) == alone[json.dumps(fields)]
    if kind == "bad":
        with contextlib.suppress(openai.BadRequestError):
            answer(client, fields, stream)
            return False
        return True
    with contextlib.suppress(openai.APITimeoutError):
        impatient = client if stream else client.with_options(timeout=0.5)
        reply = create(impatient, {"messages": STORY, "max_tokens": 4000}, stream)
        if stream:
            with reply:
                next(reply)
    return True


def resident(pid):
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) / 1024


def served_rate(client, level):
    """Timed at the client, which parses afterwards: it shares the server's cores."""
    time.sleep(2)  # let the `generate` before it finish going away
    with client.chat.completions.with_streaming_response.create(
        model=f"{args.model}:{level}",
        messages=STORY,
        max_tokens=args.tokens,
        stream=True,
        stream_options={"include_usage": True},
    ) as response:
        lines = [(time.perf_counter(), line) for line in response.iter_lines() if "{" in line]
    chunks = [json.loads(line.removeprefix("data: ")) for _, line in lines]
    text = "".join(c["delta"].get("content", "") for chunk in chunks for c in chunk["choices"])
    return text, (chunks[-1]["usage"]["completion_tokens"] - 1) / (lines[-1][0] - lines[0][0])


def generated_rate(level):
    flags = "--prompt", STORY[0]["content"], "--effort", level, "--max-tokens", args.tokens
    command = map(str, (*common.EFFORT, "generate", "--model", args.model, *flags))
    done = subprocess.run(list(command), capture_output=True, text=True, check=True)
    return done.stdout[:-1], float(re.search(r"reply: \d+ tokens, ([\d.]+)", done.stderr)[1])


rng, plan = random.Random(0), []
for number in range(args.requests):
    kind = {4: "bad", 9: "abandoned"}.get(number % 10, "good")
    fields = good_request(rng) | (rng.choice(BAD) if kind == "bad" else {})
    plan.append((kind, fields, rng.random() < 0.5))

with serving(args.model, "--prompt-cache-bytes", "0") as (client, *_):
    distinct = {json.dumps(fields) for kind, fields, _ in plan if kind == "good"}
    alone = {fields: answer(client, json.loads(fields)) for fields in sorted(distinct)}

with serving(args.model) as (client, _, pid), ThreadPoolExecutor(args.clients) as pool:
    sizes, wrong = [], 0
    for done, right in enumerate(pool.map(lambda job: send(client, *job), plan), 1):
        wrong += not right
        if done % max(args.requests // 5, 1) == 0:
            sizes.append(resident(pid))
    print(f"{args.model}; {common.machine()}")
    print(f"{args.requests} requests from {args.clients} clients: {wrong} went wrong")
    print("MiB resident after each fifth:", *(f"{size:.0f}" for size in sizes))
    if wrong or not args.rounds:
        raise SystemExit(bool(wrong))

    print(f"{'effort':8}{'generate':>10}{'serve':>10}{'ratio':>8}   (tokens/s)")
    for level in (1, 0.5):
        rates = []
        for _ in range(args.rounds):
            texts, pair = zip(generated_rate(level), served_rate(client, level), strict=True)
            if texts[0] != texts[1]:
                raise SystemExit("serve and generate give different replies")
            rates.append(pair)
        direct, served = map(statistics.median, zip(*rates, strict=True))
        print(f"{level:<8}{direct:10.1f}{served:10.1f}{served / direct:8.2f}")
