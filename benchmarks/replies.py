"""Timing a loaded model through the engine that `effort generate` runs."""

import time

from effort.runtime.engine import Engine, Outcome, Settings
from effort.text.events import Text

_STORY = "Paris is a city with a long history, and many people visit it every year. "
_CITIES = ("Paris", "Rome", "Oslo", "Lima", "Cairo", "Delhi", "Tokyo", "Quito")


def reply(engine: Engine, prompt: list[int], settings: Settings) -> tuple[str, Outcome]:
    *events, end = engine.run(prompt, settings)
    return "".join(event.text for event in events if isinstance(event, Text)), end.outcome


def generator(model, tokenizer) -> Engine:
    """Checked and warm. It writes on past an end of text, as llama-bench does."""
    tokenizer.eos_token_ids.clear()
    engine = Engine(model, tokenizer)
    engine.warm_up(print)
    text, _ = reply(engine, tokenizer.encode("The capital of France is"), Settings(1.0, 8))
    if "Paris" not in text:
        raise SystemExit(f"the model gives a wrong answer: {text!r}")
    return engine


def reply_speed(engine: Engine, effort: float, tokens: int) -> float:
    _, outcome = reply(engine, engine.tokenizer.encode("Paris"), Settings(effort, tokens))
    return outcome.tokens / outcome.reply_seconds


def batch_speed(engine: Engine, effort: float, tokens: int) -> float:
    """Of eight sequences together, from the step after their prompts are read."""
    sequences = [
        engine.add(engine.tokenizer.encode(city), Settings(effort, tokens + 1)) for city in _CITIES
    ]
    engine.step()
    before, start = sum(each.outcome.tokens for each in sequences), time.perf_counter()
    while engine.busy:
        engine.step()
    return (sum(each.outcome.tokens for each in sequences) - before) / (time.perf_counter() - start)


def prompt_speed(engine: Engine, tokens: int) -> float:
    """Up to the first token of the reply."""
    prompt = engine.tokenizer.encode(_STORY * tokens)[:tokens]
    return tokens / reply(engine, prompt, Settings(1.0, 1))[1].prompt_seconds
