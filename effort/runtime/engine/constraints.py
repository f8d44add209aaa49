"""Holding a reply to a grammar, by leaving out the tokens that would break it."""

import dataclasses
import functools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from effort.errors import EffortError
from effort.text import grammars, schemas
from effort.text.chat import Chat
from effort.text.control import BREAK
from effort.text.events import ReplyPart, Text, ToolCall
from effort.text.grammars import Grammar
from effort.text.replies import CHANNEL, END, MESSAGE, START, ReplyFormat
from effort.text.schemas import GrammarError
from effort.text.tools import Tool

# A row of llguidance's parser has about four items for each optional property of an object.
_LIMITS = LLParserLimits(max_items_in_row=10 * grammars.MOST_SUBSCHEMAS, verbose_errors=False)
# llguidance compiles by recursion, and a stack that overflows there ends the process.
_STACK_BYTES = 256 << 20
_OTHER_MARKERS = (CHANNEL, END, MESSAGE, START, "<|constrain|>", "[ARGS]", "[CALL_ID]")


@dataclasses.dataclass
class GrammarConstraint:
    """The tokens that one reply may go on with."""

    matcher: LLMatcher
    token_count: int
    chat: Chat

    def copy(self) -> Self:
        return dataclasses.replace(self, matcher=self.matcher.deep_copy())

    def allowed(self) -> np.ndarray:
        """A bool for each token. An end of turn is allowed once the reply is complete."""
        bits = np.frombuffer(self.matcher.compute_bitmask(), np.uint8)
        if self.matcher.is_error():  # from this token or the last
            raise EffortError(f"the reply's format cannot be held: {_reason(self.matcher)}")
        return np.unpackbits(bits, count=self.token_count, bitorder="little").view(bool)

    def advance(self, token: int) -> None:
        self.matcher.consume_token(token)

    def check(self, reply: list[ReplyPart]) -> None:
        """Validate a finished reply, since no grammar says all that a schema does."""
        strict = {tool.name: tool.parameters for tool in self.chat.tools if tool.strict}
        calls = [part for part in reply if isinstance(part, ToolCall)]
        held = [(strict[call.name], call.arguments) for call in calls if call.name in strict]
        if not calls and (output := self.chat.output_format) and output.schema is not None:
            held.append((output.schema, "".join(p.text for p in reply if isinstance(p, Text))))
        for schema, text in held:
            if fault := schemas.fault(schema, text):
                raise EffortError(f"the reply broke its schema: {fault:.300}")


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
        self._barred = {
            token
            for token, added in tokenizer.added_tokens_decoder.items()
            if added.special and not any(added.content in marker for marker in markers)
        }
        self._barred |= {*self.ends, *(token for token, text in enumerate(self.tokens) if not text)}
        self.special_token_ids = sorted(self._barred)
        self._ids = {text: n for n, text in enumerate(self.tokens) if n not in self._barred}

    def __call__(self, text: bytes) -> list[int]:
        """The model's own tokens for a text that the grammar leaves no choice about."""
        tokens = self._tokenizer.encode_rendered(BREAK + text.decode())
        if self._barred.isdisjoint(tokens) and b"".join(self.tokens[t] for t in tokens) == text:
            return tokens
        tokens = []  # the longest first
        while size := next((n for n in range(32, 0, -1) if text[:n] in self._ids), 0):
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
        matcher = self._matcher(
            vocabulary, grammars.of_reply(chat, reply_format, content, arguments)
        )
        return GrammarConstraint(matcher, self._tokenizer.token_count, chat)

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
