"""A chat, rewritten so that all of it reaches the model through a template of few places.

A chat that the template takes as it is comes back unchanged.
"""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from effort.text.calls import TAGGED, CallSyntax
from effort.text.messages import Message
from effort.text.template_traits import TemplateTraits

_TOOLS = """\
You can call these tools, each given with the JSON Schema of its arguments:

{tools}

To call one, write this and then wait for its result:

{example}

The result comes between <tool_response> tags. If you need no tool, answer as usual."""


def adapt(chat: list[Message], tools: list[Any], traits: TemplateTraits) -> list[Message]:
    """Rewrite the chat, from `messages.plain`, for a template. `tools` are definitions."""
    native = traits.syntax is not None
    if not traits.later_system:
        leading = instructions(chat)
        rest = chat[len(leading) :]
        chat = leading + [m | {"role": "user"} if m["role"] == "system" else m for m in rest]
    if tools and not native:
        chat = _with_instructions(chat, _describe(tools))
    if not traits.calls or (tools and not native):
        chat = _as_text(chat, traits.syntax or TAGGED, results=not (native and traits.results))
    elif not traits.results:
        chat = _as_text(chat, None, results=True)
    else:
        if not traits.parallel_calls:
            chat = list(_one_call_a_turn(chat))
        if not traits.user_after_result:
            chat = _joined(chat, {("tool", "user")})
    chat = _placed_instructions(chat, traits)
    if not traits.repeated_roles:
        chat = _joined(chat, {("user", "user"), ("assistant", "assistant")})
    return chat


def _describe(tools: list[Any]) -> str:
    functions = (tool.get("function", tool) for tool in tools)
    return _TOOLS.format(
        tools="\n".join(json.dumps(function, ensure_ascii=False) for function in functions),
        example=TAGGED.spell("the tool's name", {"an argument": "its value"}),
    )


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _with_instructions(chat: list[Message], text: str) -> list[Message]:
    if chat[0]["role"] != "system":
        return [{"role": "system", "content": text}, *chat]
    return [chat[0] | {"content": _paragraphs(chat[0]["content"], text)}, *chat[1:]]


def _as_text(chat: list[Message], syntax: CallSyntax | None, results: bool) -> list[Message]:
    """With calls in the assistant's words if there is a `syntax`, and `results` in the user's."""
    rewritten: list[Message] = []
    for is_result, run in itertools.groupby(chat, lambda message: message["role"] == "tool"):
        if is_result and results:
            tagged = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in run)
            rewritten.append({"role": "user", "content": "\n".join(tagged)})
        else:
            rewritten += [_spelled(message, syntax) if syntax else message for message in run]
    return rewritten


def _spelled(message: Message, syntax: CallSyntax) -> Message:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    made = [syntax.spell(function["name"], function["arguments"]) for function in functions]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *made]))}


def _one_call_a_turn(chat: list[Message]) -> Iterator[Message]:
    """Each of several calls gets a message of its own, followed by its result."""
    position = 0
    while position < len(chat):
        message, position = chat[position], position + 1
        made = message.get("tool_calls", ())
        if len(made) < 2:
            yield message
            continue
        results = []
        while position < len(chat) and chat[position]["role"] == "tool":
            results.append(chat[position])
            position += 1
        order = {str(call.get("id")): number for number, call in enumerate(made)}
        results.sort(key=lambda result: order.get(str(result.get("tool_call_id")), len(made)))
        for number, call in enumerate(made):
            opening = {"role": "assistant", "content": ""} if number else message
            yield opening | {"tool_calls": [call]}
            yield from results[number : number + 1]
        yield from results[len(made) :]


def instructions(chat: list[Message]) -> list[Message]:
    return list(itertools.takewhile(lambda message: message["role"] == "system", chat))


def _placed_instructions(chat: list[Message], traits: TemplateTraits) -> list[Message]:
    """The first system messages become one, or the user's, where they have no place."""
    leading = instructions(chat)
    rest = chat[len(leading) :]
    if not traits.second_system:
        leading = _joined(leading, {("system", "system")})
    if traits.system and (traits.system_after_result or chat[-1]["role"] != "tool"):
        return leading + rest
    opening = [message | {"role": "user"} for message in leading] + rest[:1]
    return _joined(opening, {("user", "user")}) + rest[1:]


def _joined(chat: list[Message], pairs: set[tuple[str, str]]) -> list[Message]:
    """A message is appended to the one before it where their roles make one of `pairs`."""
    runs: list[list[Message]] = []
    for message in chat:
        joins = runs and (runs[-1][0]["role"], message["role"]) in pairs
        if joins and "tool_calls" not in runs[-1][-1]:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[0] | run[-1] | {"role": run[0]["role"], "content": _contents(run)} for run in runs]


def _contents(run: list[Message]) -> str:
    return _paragraphs(*(message["content"] for message in run))
