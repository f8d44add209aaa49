"""Timing a loaded model through the code that `effort generate` runs."""

from effort.runtime.engine.generation import Generator, Listener, Settings

_STORY = "Paris is a city with a long history, and many people visit it every year. "


class _Text(Listener):
    text = ""

    def step(self, step):
        self.text += step.text


def generator(model, tokenizer) -> Generator:
    """Checked and warm. It writes on past an end of text, as llama-bench does."""
    tokenizer.eos_token_ids.clear()
    made, heard = Generator(model, tokenizer, None), _Text()
    made.warm_up(print)
    made.reply(tokenizer.encode("The capital of France is"), Settings(1.0, 8), heard)
    if "Paris" not in heard.text:
        raise SystemExit(f"the model gives a wrong answer: {heard.text!r}")
    return made


def reply_speed(made: Generator, effort: float, tokens: int) -> float:
    outcome = made.reply(made.tokenizer.encode("Paris"), Settings(effort, tokens), Listener())
    return outcome.tokens / outcome.reply_seconds


def prompt_speed(made: Generator, tokens: int) -> float:
    """Up to the first token of the reply."""
    prompt = made.tokenizer.encode(_STORY * tokens)[:tokens]
    return tokens / made.reply(prompt, Settings(0.5, 1), Listener()).prompt_seconds
