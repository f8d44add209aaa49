"""What a chat template has a place for, found by giving it small chats and reading the result.

A template is a program, and its source says little: SmolLM3's describes tools and drops calls.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from effort.errors import EffortError
from effort.text import calls
from effort.text.calls import CallSyntax
from effort.text.messages import Message

# Messages, tools and variables to the text of a prompt.
Render = Callable[..., str]

_PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Which one"}},
    "required": ["city"],
}
_FUNCTION = {"name": "probe_tool", "description": "A tool", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_LEAST_EFFORTS = ("none", "no_think", "minimal", "low")
SWITCHES = ("enable_thinking", "thinking")  # the second is DeepSeek's and Granite's


@dataclass(frozen=True)
class TemplateTraits:
    system: bool  # it shows a first system message
    system_after_result: bool  # also when the chat ends with a tool's result
    second_system: bool
    later_system: bool
    repeated_roles: bool  # two messages in a row can have one role
    syntax: CallSyntax | None  # None if it cannot offer tools, or its calls cannot be read
    undescribed_tools: bool  # a tool may lack a description and parameters
    calls: bool  # it shows an earlier call
    parallel_calls: bool
    results: bool  # it shows a tool's result
    user_after_result: bool  # the user may speak next
    reasoning_effort: bool  # the variable changes the prompt
    least_effort: str | None  # the lowest value of it that the template takes
    switches: tuple[str, ...]  # the variables that turn thinking on and off


def _said(role: str, name: str) -> Message:
    return {"role": role, "content": f"probe_{name}"}


def _round_trip(count: int) -> list[Message]:
    ids = [f"probe000{number}" for number in range(count)]
    made = [
        {
            "id": each,
            "type": "function",
            "function": {"name": "probe_tool", "arguments": {"city": f"probe_argument{number}"}},
        }
        for number, each in enumerate(ids)
    ]
    results = [
        _said("tool", f"result{number}") | {"tool_call_id": each, "name": "probe_tool"}
        for number, each in enumerate(ids)
    ]
    return [{"role": "assistant", "content": "", "tool_calls": made}, *results]


def probe(render: Render, tokenizer: Any) -> TemplateTraits:
    def text(messages: list[Message], tools: Any = None, **variables: Any) -> str:
        try:
            return render(messages, tools, **variables)
        except EffortError:
            return ""

    system, user, reply = _said("system", "system"), _said("user", "user"), _said("assistant", "a")
    other, again = _said("system", "other"), _said("user", "again")
    plain, offering = text([user]), text([user], _TOOLS)
    tools = _TOOLS if "probe_tool" in offering else None
    called, twice = (text([user, *_round_trip(count)], tools) for count in (1, 2))

    def shows(messages: list[Message], *names: str, tools: Any = None) -> bool:
        """A template that needs a request's own variables is taken at its word."""
        shown = text(messages, tools)
        return not plain or all(f"probe_{name}" in shown for name in names)

    def switches(name: str) -> bool:
        return text([user], **{name: True}) != text([user], **{name: False})

    efforts = {level: text([user], reasoning_effort=level) for level in (*_LEAST_EFFORTS, "high")}
    return TemplateTraits(
        system=shows([system, user], "system"),
        system_after_result=shows([system, user, *_round_trip(1)], "system", tools=tools),
        second_system=shows([system, other, user], "system", "other"),
        later_system=shows([system, user, reply, other, again], "system", "other"),
        repeated_roles=shows([user, again], "user", "again"),
        syntax=_syntax(tokenizer, offering + called) if tools else None,
        undescribed_tools=bool(text([user], [{"type": "function", "function": {"name": "f"}}])),
        calls="probe_argument0" in called,
        parallel_calls="probe_argument1" in twice and "probe_result1" in twice,
        results="probe_result0" in called,
        user_after_result=shows([user, *_round_trip(1), again], "again", tools=tools),
        reasoning_effort=not plain or bool({*efforts.values()} - {"", plain}),
        least_effort=next((level for level in _LEAST_EFFORTS if efforts[level]), None),
        switches=tuple(filter(switches, SWITCHES)),
    )


def _syntax(tokenizer: Any, shown: str) -> CallSyntax | None:
    """`shown` is what the template makes of a tool and of a call."""
    if tokenizer.has_channels:
        return calls.HARMONY
    if tokenizer.has_tool_calling:
        own = CallSyntax(
            tokenizer.tool_call_start, tokenizer.tool_call_end, parser=tokenizer.tool_parser
        )
        if own.start == "[TOOL_CALLS]":
            return dataclasses.replace(own, layout="args" if "[ARGS]" in shown else "list")
        return own
    if calls.TAGGED.start in shown and '"arguments"' in shown:
        return calls.TAGGED
    if calls.GRANITE.start in shown:
        return calls.GRANITE
    if '{"name": "probe_tool", "parameters": ' in shown:
        return calls.LLAMA
    return None
