"""Replies at temperature 1 under 20 schemas: how many validate, and their speed beside free ones.

python -m benchmarks.serving.schemas --model BUCKETS [--seeds 10] [--untimed]
"""

import argparse
import collections
import json
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema

from benchmarks import common
from benchmarks.serving import servers

TEXT, WHOLE, NUMBER, FLAG = ({"type": kind} for kind in ("string", "integer", "number", "boolean"))


def record(required=None, **properties):
    rest = {"required": [*(required or properties)], "additionalProperties": False}
    return {"type": "object", "properties": properties} | rest


def several(items, least=1, most=4):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def between(kind, least, most):
    return kind | {"minimum": least, "maximum": most}


SCHEMAS = {
    "a person": record(name=TEXT, age=between(WHOLE, 0, 120)),
    "a review's sentiment": record(sentiment={"enum": ["good", "bad", "mixed"]}, sure=FLAG),
    "a shopping list": several(TEXT, 2, 5),
    "a place on a map": record(lat=between(NUMBER, -90, 90), lon=between(NUMBER, -180, 180)),
    "a meeting": record(day=TEXT | {"format": "date"}, title=TEXT | {"maxLength": 30}),
    "a server": record(ip=TEXT | {"format": "ipv4"}, port=between(WHOLE, 1, 65535)),
    "a session": record(id=TEXT | {"format": "uuid"}, active=FLAG),
    "a product": record(code=TEXT | {"pattern": "^[A-Z]{3}-[0-9]{4}$"}, price=NUMBER),
    "a book": record(["title"], title=TEXT, year=WHOLE, author=TEXT),
    "a customer": record(name=TEXT, address=record(street=TEXT, city=TEXT)),
    "an order": record(lines=several(record(item=TEXT, count=between(WHOLE, 1, 9)), 1, 3)),
    "a pet, or none": record(pet={"type": ["string", "null"]}),
    "a shape": {
        "anyOf": [record(kind={"const": "circle"}, radius=NUMBER), record(kind={"const": "dot"})]
    },
    "a payment": {
        "oneOf": [record(by={"const": "card"}, digits=WHOLE), record(by={"const": "cash"})]
    },
    "a tree": record(value=WHOLE, children=several({"$ref": "#"}, 0, 2)),
    "a line between two points": record(a={"$ref": "#/$defs/p"}, b={"$ref": "#/$defs/p"})
    | {"$defs": {"p": record(x=WHOLE, y=WHOLE)}},
    "a name and its score": several(False, 2, 2) | {"prefixItems": [TEXT, NUMBER]},
    "the scores of a game": {"type": "object", "additionalProperties": WHOLE, "maxProperties": 3},
    "a city's weather": record(
        **{"città": {"enum": ["Kraków", "東京"]}, "°C": WHOLE | {"multipleOf": 5}}
    ),
    "anything you like": {"type": "object"},
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", required=True, help=servers.MODEL_HELP)
parser.add_argument("--seeds", type=int, default=10, help="the replies to each schema")
parser.add_argument("--tokens", type=int, default=128, help="where a reply is cut")
parser.add_argument("--untimed", action="store_true", help="only validate, eight at a time")
args = parser.parse_args()


def ask(topic, seed, limit, **fields):
    """The choice, its tokens and its seconds."""
    messages = [{"role": "user", "content": f"Give an example of {topic}, as JSON."}]
    start = time.perf_counter()
    reply = client.chat.completions.create(
        model="any", messages=messages, temperature=1, seed=seed, max_tokens=limit, **fields
    )
    return reply.choices[0], reply.usage.completion_tokens, time.perf_counter() - start


def held(topic, seed):
    schema = {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMAS[topic]}}
    return ask(topic, seed, args.tokens, response_format=schema)


def verdict(topic, choice):
    if choice.finish_reason == "length":
        return "cut by length"
    try:
        checker = jsonschema.FormatChecker()
        jsonschema.validate(
            json.loads(choice.message.content), SCHEMAS[topic], format_checker=checker
        )
    except (ValueError, jsonschema.ValidationError) as error:
        print(f"{topic}: {choice.message.content!r}: {error}")
        return "invalid"
    return "valid"


cases = [(topic, seed) for topic in SCHEMAS for seed in range(args.seeds)]
with servers.serving(args.model) as (client, *_):
    results, free = [], []
    if args.untimed:
        with ThreadPoolExecutor(8) as pool:
            results += pool.map(lambda case: held(*case), cases)
    else:
        ask("a warm-up", 0, 4, response_format={"type": "json_object"})
        for topic, seed in cases:
            if not seed:
                ask(topic, seed, 1)  # so that neither of a pair reads the prompt
            results.append(held(topic, seed))
            free.append(ask(topic, seed, results[-1][1]))

verdicts = collections.Counter(
    verdict(case[0], r[0]) for case, r in zip(cases, results, strict=True)
)
print(f"{args.model}; {common.machine()}; {len(cases)} replies over {len(SCHEMAS)} schemas")
print(*(f"{verdicts[name]} {name}" for name in ("valid", "cut by length", "invalid")), sep=", ")
if verdicts["invalid"]:
    raise SystemExit(1)
if free:
    # Only pairs of one length count, so that a request's fixed cost weighs on both alike.
    pairs = [
        (ours, other) for ours, other in zip(results, free, strict=True) if ours[1] == other[1]
    ]
    tokens = sum(ours[1] for ours, _ in pairs)
    rates = [tokens / sum(reply[2] for reply in side) for side in zip(*pairs, strict=True)]
    print(f"{len(pairs)} pairs: {rates[0]:.1f} tokens/s with a schema, {rates[1]:.1f} without")
    print(f"ratio {rates[0] / rates[1]:.2f}, compiling the schema included")
