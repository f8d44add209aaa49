"""What `generate` and `chat` share: a loaded model that streams a reply to the terminal."""

import argparse
import sys
from typing import Any

import jinja2
import mlx.core as mx
from mlx_lm import stream_generate
from mlx_lm.sample_utils import make_sampler

from effort.errors import EffortError
from effort.io.files import size_text
from effort.runtime import memory
from effort.runtime.layers import Meter
from effort.runtime.loading import load


class Session:
    """Text goes to stdout, and everything about it to stderr."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.model, self.tokenizer = load(
            args.model, args.effort, ranks=args.ranks, backend=args.backend, revision=args.revision
        )
        print(self.model.description, file=sys.stderr)
        if args.seed is not None:
            mx.random.seed(args.seed)
        system = args.system_prompt
        self.messages = [{"role": "system", "content": system}] if system else []

    def templated(self, text: str) -> list[int]:
        """The tokens of the conversation so far, and of the user then saying `text`."""
        text.encode()  # undecodable arguments arrive as surrogates, which tokenizers chokes on
        messages = [*self.messages, {"role": "user", "content": text}]
        try:
            return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        except jinja2.TemplateError as error:
            raise EffortError(f"the model's chat template refuses this: {error}") from None

    def reply(self, prompt: list[int], cache: Any = None) -> tuple[str, list[int]]:
        if not prompt:
            raise EffortError("the prompt is empty")
        if max(prompt) >= self.model.args.vocab_size:
            raise EffortError(f"the prompt has token {max(prompt)}, for which the model has no row")
        meter = self.model.dial.meter = Meter()
        sampler = make_sampler(self.args.temp, self.args.top_p)
        text, tokens = "", []
        for last in stream_generate(
            self.model, self.tokenizer, prompt, self.args.max_tokens, sampler=sampler,
            prompt_cache=cache, prefill_step_size=512,
        ):  # fmt: skip
            print(last.text, end="", flush=True)
            text += last.text
            tokens.append(last.token)
        print(flush=True)
        print(
            f"prompt: {last.prompt_tokens} tokens, {last.prompt_tps:.1f} tokens/s; "
            f"reply: {last.generation_tokens} tokens, {last.generation_tps:.1f} tokens/s; "
            f"share read: {meter.share:.3f}; peak memory: {size_text(memory.peak())}",
            file=sys.stderr,
        )
        return text, tokens
