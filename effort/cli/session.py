"""From a command's flags to a model that is ready to reply, converting it if need be."""

import argparse
import contextlib
import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from effort import store
from effort.cli.sampling import sampling_of
from effort.errors import EffortError
from effort.io.folders import Folder
from effort.io.progress import Progress
from effort.io.terminal import warn
from effort.pipeline import caching
from effort.runtime.engine import Engine, Settings
from effort.runtime.engine.constraints import ConstraintCompiler
from effort.runtime.loading import load
from effort.runtime.model.base import Model
from effort.runtime.model.graph_route import KVQuantization
from effort.store.checks import DamagedError
from effort.text import templates
from effort.text.chat import Chat, ChatEncoder, ChatPrompt
from effort.text.replies import MarkupParser, ReplyFormat
from effort.text.tools import OutputFormat, ToolChoice

Turn = tuple[str, str]  # what the user said, and the reply


def _load(args: argparse.Namespace, mend: bool = False) -> tuple[Model, Any, Folder]:
    """The model that `args.model` names, with its tokenizer and its folder."""
    with contextlib.redirect_stdout(sys.stderr):  # stdout is for the answer
        cached = caching.runnable(
            args.model, args.revision, Progress(),
            backend=args.backend, context=args.max_context, mend=mend, force=args.force,
        )  # fmt: skip
    path, revision = (cached, None) if cached else (args.model, args.revision)
    try:
        folder, index = store.find_index(path, revision)
        model, tokenizer = load(
            path, args.effort, ranks=args.ranks, backend=args.backend, revision=revision,
            threads=args.threads, verify=not args.no_verify, adapter_path=args.adapter_path,
        )  # fmt: skip
    except DamagedError:
        if mend or not cached:
            raise
        warn(f"the cached files of {args.model} are damaged: converting it again")
        return _load(args, mend=True)
    if not str(path).endswith(index) and (others := store.kinds_in(folder)[1:]):
        model.description += f" (for the folder's {' or '.join(others)}, give that index file)"
    return model, tokenizer, folder


class Session:
    """A loaded model, its engine, and the settings that the flags give each reply."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self.variables = args, args.chat_template_config
        templates.check_variables(self.variables)
        if args.draft_effort and args.draft_effort >= args.effort:
            raise EffortError(f"--draft-effort must be below --effort, which is {args.effort:g}")
        self.model, self.tokenizer, folder = _load(args)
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
        sampling, drafts = sampling_of(args, folder), args.num_draft_tokens
        self.defaults = Settings(args.effort, args.max_tokens, sampling, draft_tokens=drafts)
        self._encoder = ChatEncoder(self.tokenizer, self.variables)
        self._compiler = ConstraintCompiler(self.tokenizer)
        self._seeds = np.random.default_rng(args.seed)

    def encode(self, earlier: Sequence[Turn], message: str) -> ChatPrompt:
        system = self._args.system_prompt
        messages = [{"role": "system", "content": system}] if system else []
        for said, reply in earlier:
            messages += [{"role": "user", "content": said}, {"role": "assistant", "content": reply}]
        messages.append({"role": "user", "content": message})
        (message + (system or "")).encode()  # undecodable arguments arrive as surrogates
        return self._encoder.encode(self._chat(messages))

    def _chat(self, messages: Sequence[dict[str, str]]) -> Chat:
        """No one is here to run a tool, so whatever looks like a call is shown as written."""
        schema = self._args.json_schema
        output_format = None if schema is None else OutputFormat(schema)
        return Chat(messages, tool_choice=ToolChoice(()), output_format=output_format)

    def settings(self, reply_format: ReplyFormat, **changes: Any) -> Settings:
        """The settings of the next reply. Each has a seed of its own, drawn from `--seed`."""
        seed = int(self._seeds.integers(2**63))
        return dataclasses.replace(
            self.defaults,
            sampling=dataclasses.replace(self.defaults.sampling, seed=seed),
            parser=MarkupParser(self.tokenizer, reply_format),
            constraint=self._compiler.compile(self._chat(()), reply_format),
            **changes,
        )
