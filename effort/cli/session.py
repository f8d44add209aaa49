"""From the flags of `generate`, `chat` and `serve` to a model that is ready to reply."""

import argparse
import dataclasses
import sys
from typing import Any

import numpy as np

from effort.errors import EffortError, one_line
from effort.io.terminal import warn
from effort.runtime.engine import Engine, Sampling, Settings
from effort.runtime.engine.constraints import ConstraintCompiler
from effort.runtime.loading import load
from effort.runtime.model.graph_route import KVQuantization
from effort.text import templates
from effort.text.chat import Chat, ChatEncoder, ChatPrompt
from effort.text.replies import MarkupParser, ReplyFormat


def say(message: str) -> None:
    """Text goes to stdout, and everything about it to stderr."""
    print(one_line(message), file=sys.stderr, flush=True)


class Session:
    def __init__(self, args: argparse.Namespace) -> None:
        self.variables: dict[str, Any] = args.chat_template_config
        templates.check_variables(self.variables)
        if args.draft_effort and args.draft_effort >= args.effort:
            raise EffortError(f"--draft-effort must be below --effort, which is {args.effort:g}")
        self.model, self.tokenizer = load(
            args.model,
            args.effort,
            ranks=args.ranks,
            backend=args.backend,
            revision=args.revision,
            threads=args.threads,
            verify=not args.no_verify,
            adapter_path=args.adapter_path,
        )
        trained = self.model.context
        if args.max_context and trained and args.max_context > trained:
            warn(f"the model was made for a context of {trained} tokens, and may ramble past it")
        kv = KVQuantization(args.kv_bits, args.kv_group_size, args.quantized_kv_start)
        self.engine = Engine(
            self.model,
            self.tokenizer,
            context=args.max_context or trained,
            prompt_effort=args.prompt_effort,
            draft_effort=args.draft_effort,
            kv=kv if args.kv_bits else None,
        )
        sampling = Sampling(
            temperature=args.temp,
            top_p=args.top_p,
            top_k=args.top_k,
            min_p=args.min_p,
            repetition_penalty=args.repetition_penalty,
            repetition_context_size=args.repetition_context_size,
        )
        self.defaults = Settings(
            args.effort, args.max_tokens, sampling, draft_tokens=args.num_draft_tokens
        )
        self._encoder = ChatEncoder(self.tokenizer, self.variables)
        self._seeds = np.random.default_rng(getattr(args, "seed", None))

    def settings(self, **changes: Any) -> Settings:
        """For the next reply: each has a seed of its own, drawn from `--seed`."""
        seed = int(self._seeds.integers(2**63))
        sampling = dataclasses.replace(self.defaults.sampling, seed=seed)
        return dataclasses.replace(self.defaults, sampling=sampling, **changes)

    def chat_settings(self, chat: Chat, reply_format: ReplyFormat, **changes: Any) -> Settings:
        """For a reply whose thoughts are told from its content, in the format that `chat` asks."""
        constraint = ConstraintCompiler(self.tokenizer).compile(chat, reply_format)
        parser = MarkupParser(self.tokenizer, reply_format)
        return self.settings(parser=parser, constraint=constraint, **changes)

    def encode(self, chat: Chat) -> ChatPrompt:
        for message in chat.messages:
            message["content"].encode()  # undecodable arguments arrive as surrogates
        return self._encoder.encode(chat)
