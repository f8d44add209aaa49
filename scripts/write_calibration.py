"""Have a model write the calibration text that effort ships.

    python scripts/write_calibration.py http://127.0.0.1:8080/v1 effort/quantize/text.jsonl

The server is any that has OpenAI's chat API, running HuggingFaceTB/SmolLM3-3B. Each line of the
result is a document or a chat. The kinds take turns, so any leading part of the file is as varied
as the whole. A file that is there already is carried on.
"""

import argparse
import itertools
import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from openai import OpenAI

TOKENS, TOKENS_EACH, MEAN_TOKENS = 64_000, 384, 340
SAMPLING: dict[str, Any] = {
    "temperature": 0.9,
    "top_p": 0.95,
    "extra_body": {"top_k": 40, "min_p": 0.05},
}
SYSTEM = {"role": "system", "content": "You write well. /no_think /system_override"}

TOPICS = [
    "a river delta", "a medieval siege", "bread", "a jazz record", "volcanoes", "a court ruling",
    "the immune system", "a football final", "inflation", "a railway line", "migrating birds",
    "a silent film", "sleep", "a mountain village", "batteries", "an election", "a shipwreck",
    "free will", "a painter's last years", "gardening", "the moons of Jupiter", "a labour strike",
    "a video game", "moving house", "a cathedral", "learning a language", "a hurricane",
    "a small business", "ancient trade routes", "a family quarrel", "vaccines", "chess",
    "computer networks", "a television series", "coral reefs", "a job interview", "taxes",
]  # fmt: skip
GENRES = [
    "an encyclopedia article, full of names and dates,", "a newspaper report", "a short story",
    "a casual forum post", "a textbook passage", "a critical review", "a letter", "a biography",
    "the opening of a research paper", "an interview", "a history", "a poem",
]  # fmt: skip
LANGUAGES = [
    "French", "Chinese", "German", "Spanish", "Russian", "Italian", "Japanese", "Portuguese",
    "Arabic",
]  # fmt: skip
CODE = [
    "Python", "C", "JavaScript", "Python", "Rust", "Java", "Bash", "Python", "Go", "C++", "SQL",
    "TypeScript", "HTML and CSS",
]  # fmt: skip
PROGRAMS = [
    "an LRU cache", "a log file parser", "an HTTP client with retries", "a library's catalogue",
    "shortest paths in a graph", "unit tests for a date parser", "a job queue", "a matrix class",
    "a backup tool", "a tokenizer", "a shopping cart", "a configuration loader", "a small game",
    "statistics over a CSV file", "a binary file reader", "user sessions", "an event emitter",
]  # fmt: skip
MATHEMATICS = [
    "percentages", "prime numbers", "integration", "probability", "triangles", "eigenvalues",
    "speed and distance", "induction", "quadratic equations", "counting", "mechanics",
]  # fmt: skip
WISHES = [
    "asks for advice about", "asks a factual question about", "asks for a list or a table about",
    "asks to have something explained simply about", "asks for a JSON object that describes",
    "asks for a short piece of writing about", "asks for a plan to do with",
]  # fmt: skip
KINDS = ["prose", "code", "chat", "foreign", "prose", "mathematics", "code", "chat"]


def pick(choices: list[str], turn: int) -> str:
    return choices[turn % len(choices)]


def instruction(kind: str, turn: int, topic: str) -> str:
    """`turn` counts the earlier requests of this kind."""
    return {
        "prose": f"Write {pick(GENRES, turn)} about {topic}. Use no Markdown.",
        "foreign": f"In {pick(LANGUAGES, turn)} only, write {pick(GENRES, turn)} about {topic}.",
        "code": f"Write a {pick(CODE, turn)} source file: {pick(PROGRAMS, turn)}. Only the code.",
        "mathematics": f"Pose a problem on {pick(MATHEMATICS, turn)}, and solve it step by step.",
        "chat": f"Write one short message in which a person {pick(WISHES, turn)} {topic}. "
        "Only the message.",
    }[kind]


def write(client: OpenAI, number: int) -> tuple[dict[str, Any], int]:
    """A line of the file, and its length in tokens."""

    def ask(messages: list[Any], most: int) -> tuple[str, int]:
        reply = client.chat.completions.create(
            model="any", messages=[SYSTEM, *messages], max_tokens=most, seed=number, **SAMPLING
        )
        assert reply.usage
        return (reply.choices[0].message.content or "").strip(), reply.usage.completion_tokens

    kind = pick(KINDS, number)
    turn = sum(pick(KINDS, earlier) == kind for earlier in range(number))
    asked = instruction(kind, turn, random.Random(number).choice(TOPICS))
    text, length = ask([{"role": "user", "content": asked}], 96 if kind == "chat" else TOKENS_EACH)
    if kind != "chat":
        return {"text": text}, length
    question = {"role": "user", "content": text.strip('"')}
    answer, more = ask([question], TOKENS_EACH - length)
    return {"messages": [question, {"role": "assistant", "content": answer}]}, length + more


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("out", type=Path)
    parser.add_argument("--at-once", type=int, default=32, help="requests in flight")
    args = parser.parse_args()
    client = OpenAI(base_url=args.url, api_key="none", timeout=7200)
    written = len(args.out.read_bytes().splitlines()) if args.out.exists() else 0
    total = written * MEAN_TOKENS
    with ThreadPoolExecutor(args.at_once) as pool, args.out.open("a", encoding="utf-8") as out:
        numbers = itertools.count(written)
        waiting = [pool.submit(write, client, next(numbers)) for _ in range(args.at_once)]
        while waiting:
            line, length = waiting.pop(0).result()
            print(json.dumps(line, ensure_ascii=False), file=out, flush=True)
            total += length
            if total + len(waiting) * MEAN_TOKENS < TOKENS:
                waiting.append(pool.submit(write, client, next(numbers)))
    print(f"about {total} tokens")


if __name__ == "__main__":
    main()
