"""A reply's tokens as thoughts, content and tool calls.

Markers and stop strings are found in the text, not among the tokens, since a model can spell one
in pieces. Text that may be the start of either is held back until the next token settles it.
"""

import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from effort.text import calls, json_text
from effort.text.calls import CallSyntax
from effort.text.events import ReplyPart, Text, Thought, ToolCall
from effort.text.tools import Tool

# "opening" is the start of the content, where thoughts or a call without a marker may still come.
# A "header" says whom the next message is for, and is not shown.
Part = Literal["opening", "content", "thoughts", "call", "unmarked call", "header"]

CHANNEL, MESSAGE, START, END = "<|channel|>", "<|message|>", "<|start|>", "<|end|>"  # gpt-oss's
_HEADER_OPENINGS = (CHANNEL, START, "to=functions.")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")
_FENCE = "```"
_LONGEST_OPENING = 512  # characters, spaces included, that can tell an unmarked call from content


@dataclass(frozen=True)
class ReplyFormat:
    """How one reply is marked up. The default is plain text."""

    first: Part = "opening"
    think_start: str = ""  # empty if the reply cannot begin to think
    think_end: str = ""
    channels: bool = False  # it is a run of messages, each with a header, as gpt-oss writes
    syntax: CallSyntax | None = None  # None if nothing in it is a call
    tools: Sequence[Tool] = ()
    parallel_calls: bool = True
    # With a constraint, only what the constraint itself takes for a call may be one.
    constrained: bool = False
    formatted: bool = False  # the content is data, so a marker inside it is only text
    continuing: bool = False  # it carries on the prompt's text, so a first space counts
    other_markers: Mapping[Part, Mapping[str, Part]] = field(default_factory=dict)

    def markers(self, part: Part) -> dict[str, Part]:
        """What ends `part`, and the part that each leads to."""
        found = dict(self.other_markers.get(part, {}))
        if part == "header" and self.channels:
            found[MESSAGE] = "content"
        elif part == "thoughts" and self.think_end:
            found[self.think_end] = "header" if self.channels else "opening"
        elif part == "call" and self.syntax and self.syntax.end:
            found[self.syntax.end] = "header" if self.channels else "content"
        elif part == "content" and not self.formatted:
            if self.channels:
                found |= dict.fromkeys((END, START, CHANNEL), "header")
            elif self.syntax:
                found[self.syntax.start] = "call"
        return found

    def openings(self) -> dict[str, Part]:
        """What counts only before any content, written without its spaces."""
        found: dict[str, Part] = {}
        if self.syntax and not self.channels:
            found[_squeezed(self.syntax.start)] = "call"
            found |= dict.fromkeys(self._unmarked_calls(self.syntax), "unmarked call")
        if self.channels:
            found |= dict.fromkeys(_HEADER_OPENINGS, "header")
        elif self.think_start:
            found[self.think_start] = "thoughts"
        return found

    def _unmarked_calls(self, syntax: CallSyntax) -> list[str]:
        """Llama marks no call, and others now and then leave their marks out or use a fence."""
        if self.formatted or (self.constrained and not syntax.bare):
            return []
        leads = ["{", '{"type":"function",']
        if not self.constrained:
            leads += ["[{", '{"type":"function","function":{', _FENCE + "json{", _FENCE + "{"]
        names = [_squeezed(json_text.dumps(tool.name)) for tool in self.tools]
        return [f'{lead}"name":{name}' for lead in leads for name in names]


class MarkupParser:
    """Reads one reply. Stop strings cut its content, and nothing else."""

    def __init__(
        self, tokenizer: Any, reply_format: ReplyFormat | None = None, stops: Iterable[str] = ()
    ) -> None:
        self._format = reply_format or ReplyFormat()
        self._detokenizer = (
            tokenizer.continuing_detokenizer() if self._format.continuing else tokenizer.detokenizer
        )
        self._stops = [stop for stop in stops if stop]
        self._openings = self._format.openings()
        self.stopped = False
        self.stop_string: str | None = None  # the one that was met
        self.thought_tokens = 0

        self._unread, self._read = "", 0  # the text still to place, and the characters before it
        self._spans: deque[tuple[int, int, int]] = deque()  # a token's number, start and end
        self._tokens = 0
        self._events: list[ReplyPart] = []
        self._thoughts: list[str] = []
        self._recipient = ""  # the tool that the last header named
        self._padded = self._format.first == "thoughts"  # line breaks come next, to be dropped
        self._enter(self._format.first)

    def add(self, token: int) -> list[ReplyPart]:
        self._detokenizer.add_token(token)
        text, start = self._detokenizer.last_segment, self._read + len(self._unread)
        # A token that is only the start of a character belongs with that character.
        self._spans.append((self._tokens, start, start + max(len(text), 1)))
        self._tokens += 1
        self.thought_tokens += self._part == "thoughts"
        return self._take(text, last=False)

    def finish(self) -> list[ReplyPart]:
        self._detokenizer.finalize()
        events = self._take(self._detokenizer.last_segment, last=True)
        return events + self._calls_that_end_the_thoughts()

    def _take(self, text: str, last: bool) -> list[ReplyPart]:
        self._unread += text
        while self._unread and not self.stopped and self._advance(last):
            pass
        events, self._events = self._events, []
        return events

    def _enter(self, part: Part) -> None:
        self._part, self._markers = part, self._format.markers(part)
        self._searched = 0  # how much of a call's text is known not to end it

    def _consume(self, count: int) -> str:
        text, self._unread = self._unread[:count], self._unread[count:]
        self._read += count
        return text

    def _advance(self, last: bool) -> bool:
        """Place what is certain. False if the rest has to wait for more."""
        if self._padded:
            self._consume(len(self._unread) - len(self._unread.lstrip("\r\n")))
            self._padded = not self._unread
            return True
        if self._part == "opening":
            return self._read_opening(last)
        if self._part == "header":
            return self._read_header(last)
        if self._part == "call":
            return self._read_call(last)
        if self._part == "unmarked call":
            return last and self._read_unmarked_call()
        return self._read_words(last)

    def _read_opening(self, last: bool) -> bool:
        head = self._unread.lstrip()
        squeezed = _squeezed(head[:_LONGEST_OPENING])
        part = next((to for text, to in self._openings.items() if squeezed.startswith(text)), None)
        syntax = self._format.syntax
        marker = {"thoughts": self._format.think_start, "call": syntax.start if syntax else ""}
        if part and head.startswith(opening := marker.get(part, "")):
            if part != "unmarked call":
                self._consume(len(self._unread) - len(head) + len(opening))
            self._padded = part == "thoughts"
            self._enter(part)
            return True
        doubtful = any(text.startswith(squeezed) for text in self._openings)
        if doubtful and not last and len(self._unread) < _LONGEST_OPENING:
            return False
        self._enter("content")
        return True

    def _read_header(self, last: bool) -> bool:
        at, marker = _find(self._unread, self._markers)
        if not marker:
            return False
        header, part = self._consume(at + len(marker)), self._markers[marker]
        if self._format.channels:
            if (recipient := _RECIPIENT.search(header)) and self._format.syntax:
                self._recipient, part = recipient[1], "call"
            elif "analysis" in header:
                part = "thoughts"
        self._enter(part)
        return True

    def _read_words(self, last: bool) -> bool:
        """Thoughts or content, up to a marker or a stop string."""
        text, thinking = self._unread, self._part == "thoughts"
        stops = [] if thinking else self._stops
        at, marker = _find(text, self._markers)
        stop_at, stop = _find(text, stops)
        doubt = len(text) if last else _first_doubt(text, self._markers)
        if stop and stop_at < min(at, doubt):
            self._say(stop_at)
            self.stopped, self.stop_string = True, stop
            return False
        if marker:
            part = self._markers[marker]
            self._say(len(text[:at].rstrip("\n")) if thinking or part == "call" else at)
            self._consume(len(self._unread) - len(text) + at + len(marker))
            self._padded = thinking and not self._format.channels
            self._enter(part)
            return True
        certain = len(text) if last else min(doubt, stop_at, _first_doubt(text, stops))
        if not last and (thinking or "call" in self._markers.values()):
            certain = len(text[:certain].rstrip("\n"))  # they may only pad a marker
        self._say(certain)
        return False

    def _say(self, count: int, before: str = "") -> None:
        """Hand on `before`, and the next `count` characters."""
        start = self._read
        text, numbers = before + self._consume(count), []
        while count and self._spans and self._spans[0][1] < self._read:
            number, _, end = self._spans.popleft()
            if end > start:
                numbers.append(number)
        if text and self._part == "thoughts":
            self._thoughts.append(text)
            self._events.append(Thought(text))
        elif text:
            self._events.append(Text(text, tuple(numbers)))

    def _read_call(self, last: bool) -> bool:
        syntax, text = self._format.syntax, self._unread
        assert syntax
        at, marker = _find(text, self._markers, self._searched)
        if marker and text.lstrip().startswith("{") and json_text.ends_inside_string(text[:at]):
            self._searched = at + 1  # an argument mentions the marker
            return True
        if not (marker or last):
            return False
        found, rest = self._calls_in(text[:at], syntax)
        if found:
            self._hand_on(found)
            self._consume(at - len(rest) if rest.strip() and not marker else at + len(marker))
            self._padded = True
        else:
            self._say_as_content(at + len(marker) * (not self._format.channels), syntax.start)
        self._enter(self._markers.get(marker, "content"))
        return True

    def _calls_in(self, text: str, syntax: CallSyntax) -> tuple[list[ToolCall], str]:
        if not self._format.channels:
            return syntax.read(text, self._format.tools)
        try:
            return [calls.call_of(self._recipient, text.strip())], ""
        except (ValueError, RecursionError):
            return [], text

    def _read_unmarked_call(self) -> bool:
        assert self._format.syntax
        text = self._unread.strip().removeprefix(_FENCE).removeprefix("json")
        found, rest = calls.read_json_calls(text, self._format.syntax.start)
        if found and not rest.strip().removeprefix(_FENCE):
            self._hand_on(found)
            self._consume(len(self._unread))
        self._enter("content")
        return True

    def _say_as_content(self, count: int, marker: str) -> None:
        """What looked like a call and is none, as when it was cut short."""
        at, stop = _find(self._unread[:count], self._stops)
        self._say(at, before=marker)
        if stop:
            self.stopped, self.stop_string = True, stop

    def _hand_on(self, found: list[ToolCall]) -> None:
        self.stopped = not self._format.parallel_calls
        self._events += found[:1] if self.stopped else found

    def _calls_that_end_the_thoughts(self) -> list[ReplyPart]:
        """Some models call without closing their thoughts. A call in their midst is a draft."""
        syntax = self._format.syntax
        if self._part != "thoughts" or self._format.constrained or not (syntax and syntax.start):
            return []
        _, marker, call = "".join(self._thoughts).rstrip().rpartition(syntax.start)
        if not (marker and call.endswith(syntax.end)):
            return []
        found, rest = syntax.read(call.removesuffix(syntax.end), self._format.tools)
        return [] if rest.strip() else [*found[: None if self._format.parallel_calls else 1]]


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _find(text: str, wanted: Iterable[str], start: int = 0) -> tuple[int, str]:
    """Where the first of `wanted` stands and which it is, or the end of `text` and nothing."""
    found = [(at, each) for each in wanted if (at := text.find(each, start)) >= 0]
    return min(found, default=(len(text), ""))


def _first_doubt(text: str, wanted: Iterable[str]) -> int:
    """From where on `text` may yet become one of `wanted`."""
    first = len(text)
    for each in wanted:
        at = text.find(each[0], max(len(text) - len(each) + 1, 0), first)
        while at >= 0 and not each.startswith(text[at:]):
            at = text.find(each[0], at + 1, first)
        first = first if at < 0 else at
    return first
