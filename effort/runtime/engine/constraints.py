"""Holding a reply to a grammar, by leaving out the tokens that would break it."""

from __future__ import annotations

import functools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from effort.errors import EffortError
from effort.text import grammars
from effort.text.chat import Chat
from effort.text.grammars import Grammar, GrammarError
from effort.text.replies import CHANNEL, END, MESSAGE, START, ReplyFormat
from effort.text.tools import Tool

_LIMITS = LLParserLimits(verbose_errors=False)
# llguidance compiles by recursion, and a stack that overflows there ends the process.
_STACK_BYTES = 256 << 20
_OTHER_MARKERS = (CHANNEL, END, MESSAGE, START, "<|constrain|>", "[ARGS]", "[CALL_ID]")


class GrammarConstraint:
    """The tokens that one reply may go on with."""

    def __init__(self, matcher: LLMatcher, token_count: int) -> None:
        self._matcher, self._token_count = matcher, token_count

    def copy(self) -> GrammarConstraint:
        return GrammarConstraint(self._matcher.deep_copy(), self._token_count)

    def allowed(self) -> np.ndarray:
        """A bool for each token. An end of turn is allowed once the reply is complete."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._token_count, bitorder="little").view(bool)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise EffortError(f"the reply's format cannot be held: {_reason(self._matcher)}")


def _reason(matcher: LLMatcher) -> str:
    return f"{matcher.get_error().strip().splitlines()[0]:.300}"


class _Vocabulary:
    """A tokenizer as llguidance wants it. Any added token that is not among `markers` is barred."""

    bos_token_id = None

    def __init__(self, tokenizer: Any, markers: frozenset[str]) -> None:
        self._tokenizer = tokenizer
        self.ends = sorted(end for end in tokenizer.eos_token_ids if end < tokenizer.token_count)
        if not self.ends:
            raise EffortError("a reply cannot be held to a format: no token ends the model's turn")
        self.eos_token_id = self.ends[0]
        self.tokens = [tokenizer.token_bytes(token) for token in range(tokenizer.token_count)]
        control = {
            token
            for token, added in tokenizer.added_tokens_decoder.items()
            if added.special and not any(added.content in marker for marker in markers)
        }
        blank = {token for token, spelled in enumerate(self.tokens) if not spelled}
        self.special_token_ids = sorted({*control, *blank, *self.ends})
        barred = set(self.special_token_ids)
        self._ids = {text: token for token, text in enumerate(self.tokens) if token not in barred}
        self._barred = barred

    def __call__(self, text: bytes) -> list[int]:
        """The model's own tokens for a text that the grammar leaves no choice about."""
        # SentencePiece puts a space before a text, so this one follows a character that is cut off.
        tokens = self._tokenizer.encode("\x02" + text.decode(), add_special_tokens=False)
        spelled = b""
        for start in reversed(range(len(tokens))):
            spelled = self.tokens[tokens[start]] + spelled
            if spelled == text and self._barred.isdisjoint(tokens[start:]):
                return tokens[start:]
        return self._longest_first(text)

    def _longest_first(self, text: bytes) -> list[int]:
        tokens = []
        while size := next(
            (n for n in range(min(len(text), 32), 0, -1) if text[:n] in self._ids), 0
        ):
            tokens.append(self._ids[text[:size]])
            text = text[size:]
        return tokens


class ConstraintCompiler:
    """Makes the constraints for one tokenizer. Any thread may call it."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = functools.cache(self._new_vocabulary)

    @functools.cached_property
    def _thread(self) -> ThreadPoolExecutor:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            thread = ThreadPoolExecutor(1)
            thread.submit(int).result()  # a pool starts its thread with its first job
            return thread
        finally:
            threading.stack_size(usual)

    def compile(self, chat: Chat, reply_format: ReplyFormat) -> GrammarConstraint | None:
        """None if the chat leaves the model free. Each reply needs a copy of its own."""
        if not chat.constrained:
            return None
        return self._thread.submit(self._compile, chat, reply_format).result()

    def _compile(self, chat: Chat, reply_format: ReplyFormat) -> GrammarConstraint:
        syntax = reply_format.syntax
        markers = {reply_format.think_start, reply_format.think_end, *_OTHER_MARKERS}
        markers |= {syntax.start, syntax.end} if syntax else set()
        vocabulary = self._vocabulary(frozenset(markers))
        content = None
        if chat.output_format:
            try:
                content = grammars.of_output(chat.output_format)
                self._matcher(vocabulary, [content])
            except GrammarError as error:
                kind = "schema" if chat.output_format.grammar is None else "grammar"
                raise GrammarError(f"the {kind} cannot be enforced: {error}") from None
        arguments = [self._arguments(vocabulary, tool) for tool in reply_format.tools]
        whole = grammars.of_reply(chat, reply_format, content, arguments)
        return GrammarConstraint(self._matcher(vocabulary, whole), self._tokenizer.token_count)

    def _arguments(self, vocabulary: LLTokenizer, tool: Tool) -> Grammar:
        """A tool that is not strict is held to its schema only where that can be done."""
        try:
            grammar = grammars.of_arguments(tool)
            self._matcher(vocabulary, [grammar])
            return grammar
        except GrammarError as error:
            if tool.strict:
                reason = f"the schema of the tool {tool.name} cannot be enforced: {error}"
                raise GrammarError(reason, tool.name) from None
        return grammars.of_schema(grammars.ANY_OBJECT)

    def _matcher(self, vocabulary: LLTokenizer, parts: list[Grammar]) -> LLMatcher:
        text = json.dumps({"grammars": parts})
        matcher = LLMatcher(vocabulary, text, log_level=0, limits=_LIMITS)
        if not matcher.is_error():
            matcher.compute_bitmask()  # some faults show only at the first token
        if matcher.is_error():
            raise GrammarError(_reason(matcher))
        if warnings := matcher.get_grammar_warnings():  # of something that it would skip
            raise GrammarError(f"{warnings[0]:.300}")
        return matcher

    def _new_vocabulary(self, markers: frozenset[str]) -> LLTokenizer:
        vocabulary = _Vocabulary(self._tokenizer, markers)
        return LLTokenizer(TokenizerWrapper(vocabulary), eos_token=vocabulary.ends)
