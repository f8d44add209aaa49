"""From the flags of `generate`, `chat` and `serve` to a model that is ready to reply."""

import argparse
import dataclasses
import sys
from typing import Any

import numpy as np

from effort.errors import EffortError, one_line
from effort.io.terminal import warn
from effort.runtime.engine.generation import Generator, Settings
from effort.runtime.engine.sampling import Sampling
from effort.runtime.loading import load
from effort.runtime.model.graph_route import KVQuantization
from effort.text import templates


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
        self.engine = self.generator = Generator(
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
        self._seeds = np.random.default_rng(getattr(args, "seed", None))

    def settings(self, **changes: Any) -> Settings:
        """For the next reply: each has a seed of its own, drawn from `--seed`."""
        seed = int(self._seeds.integers(2**63))
        sampling = dataclasses.replace(self.defaults.sampling, seed=seed)
        return dataclasses.replace(self.defaults, sampling=sampling, **changes)

    def templated(self, messages: list[dict[str, str]]) -> list[int]:
        for message in messages:
            message["content"].encode()  # undecodable arguments arrive as surrogates
        return self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, **self.variables
        )
