"""From a chat to the tokens of its prompt, and to the format of the reply that follows them."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from effort.errors import EffortError
from effort.text import calls, history, lengths, messages, template_traits
from effort.text.control import unmarked
from effort.text.messages import Message
from effort.text.replies import CHANNEL, END, MESSAGE, START, Part, ReplyFormat
from effort.text.template_traits import TemplateTraits
from effort.text.tools import OutputFormat, Tool, ToolChoice

# How a chat is spelled for a model without a template: the text before each role, and after any.
_ROLES = {
    "system": "ASSISTANT's RULE: ",
    "user": "USER: ",
    "assistant": "ASSISTANT: ",
    "stop": "\n",
}
_THINK_MARKERS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_MLX_LM_PARTS: dict[str, Part] = {"normal": "content", "reasoning": "thoughts", "tool": "call"}


@dataclass(frozen=True)
class Chat:
    """What a model is asked, whichever API or command asks it."""

    messages: Sequence[Mapping[str, Any]]  # OpenAI's. Thoughts are under `reasoning_content`
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    output_format: OutputFormat | None = None
    thinking: bool | None = None  # None leaves it to the template
    reasoning_effort: str | None = None
    continuing: bool = False  # the last message is the assistant's, and the reply carries it on
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    roles: Mapping[str, str] = field(default_factory=dict)  # for a model without one

    @property
    def callable_tools(self) -> list[Tool]:
        names = self.tool_choice.names
        return [tool for tool in self.tools if names is None or tool.name in names]

    @property
    def constrained(self) -> bool:
        choice = self.tool_choice
        strict = any(tool.strict for tool in self.callable_tools)
        return bool(self.output_format or choice.required or choice.names or strict)


class ChatPrompt(NamedTuple):
    tokens: list[int]
    reply_format: ReplyFormat


class ChatEncoder:
    """For one tokenizer. A chat's own variables override `variables`."""

    def __init__(self, tokenizer: Any, variables: Mapping[str, Any] | None = None) -> None:
        self._tokenizer, self._variables = tokenizer, dict(variables or {})
        self._template = str(tokenizer.chat_template or "")

    @functools.cached_property
    def traits(self) -> TemplateTraits:
        def render(chat: list[Message], tools: Any, **variables: Any) -> str:
            usual = {"add_generation_prompt": True} | self._variables
            return self._render(chat, tools, usual | variables, _ROLES)

        return template_traits.probe(render, self._tokenizer)

    @functools.cached_property
    def _think_markers(self) -> tuple[str, str]:
        tokenizer = self._tokenizer
        if tokenizer.has_channels:
            return f"{CHANNEL}analysis{MESSAGE}", END
        if tokenizer.has_thinking:
            return tokenizer.think_start, tokenizer.think_end
        added = tokenizer.get_added_vocab()
        known = (pair for pair in _THINK_MARKERS if pair[0] in added or pair[0] in self._template)
        return next(known, ("", ""))

    def encode(self, chat: Chat, context: int | None = None) -> ChatPrompt:
        """A chat that is far past `context` is refused before it is tokenized."""
        if context is not None and len(chat.messages) > context:
            raise lengths.ContextError(f"{len(chat.messages)} messages", f"{context} tokens")
        tokenizer, control = self._tokenizer, self._tokenizer.control
        said, offered = messages.plain(chat.messages), [tool.definition for tool in chat.tools]
        if not tokenizer.has_own_encoding:  # which takes no text for a control token
            said, offered = control.escape_chat(said), control.escape(offered)
        said = self._adapted(said, offered, chat.continuing)
        continuing = chat.continuing and said[-1]["role"] == "assistant"
        if continuing and chat.constrained:
            raise EffortError("a reply that continues a message cannot be held to a format or tool")
        variables, tools = self._variables_for(chat, continuing), self._definitions(offered)
        reply_format = self._reply_format(chat, continuing)
        if continuing:
            first = self._part_after(said[-1]["content"])
            reply_format = dataclasses.replace(reply_format, first=first)

        if tokenizer.has_own_encoding:  # it goes from messages straight to tokens
            texts = (f"{message['content']}{message.get('tool_calls', '')}" for message in said)
            lengths.check_text(tokenizer, "\n".join([*texts, str(tools)]), context)
            return ChatPrompt(tokenizer.apply_chat_template(said, tools, **variables), reply_format)
        text = self._render(said, tools, variables, chat.roles or _ROLES)
        if not continuing:
            opening, reply_format = self._opened(text, reply_format, chat)
            text += opening
        lengths.check_text(tokenizer, unmarked(text), context)
        encode = tokenizer.encode_rendered if tokenizer.has_chat_template else tokenizer.encode
        return ChatPrompt(encode(control.resolve(text)), reply_format)

    def shared_prefix(self, chat: Chat, tokens: list[int]) -> int:
        """How many of the chat's `tokens` come before its first question."""
        leading = history.instructions(messages.plain(chat.messages))
        other = dataclasses.replace(chat, messages=[*leading, {"role": "user", "content": "?"}])
        with contextlib.suppress(EffortError):  # the template may take only certain questions
            pairs = enumerate(zip(tokens, self.encode(other).tokens, strict=False))
            return next((at for at, (own, theirs) in pairs if own != theirs), 0)
        return 0

    def _adapted(self, said: list[Message], tools: list[Any], continuing: bool) -> list[Message]:
        if continuing and said and said[-1]["role"] == "assistant":
            if "tool_calls" in said[-1]:
                raise EffortError("a message that ends with a tool call cannot be continued")
            if not said[-1]["content"]:
                said.pop()
        if not said:
            raise EffortError("a chat needs at least one message")
        messages.name_results(said)
        for message in said:
            thoughts = message.pop("reasoning_content", None) or message.get("reasoning")
            if not self._think_markers[0]:
                message.pop("reasoning", None)
            elif thoughts and isinstance(thoughts, str):
                message["reasoning_content"] = thoughts
                if self._tokenizer.has_channels and not message["content"]:
                    message.setdefault("thinking", thoughts)
        traits = self.traits
        if not tools and isinstance(self._tokenizer.chat_template, dict):
            # The traits are those of the template for tools, and the default one will be used.
            traits = dataclasses.replace(traits, calls=False, syntax=None)
        return history.adapt(said, tools, traits)

    def _definitions(self, tools: list[Any]) -> list[Any] | None:
        """What the template is given. Where it cannot offer them, the messages describe them."""
        if not (tools and self.traits.syntax):
            return None
        return tools if self.traits.undescribed_tools else [*map(_described, tools)]

    def _variables_for(self, chat: Chat, continuing: bool) -> dict[str, Any]:
        variables = {"add_generation_prompt": True} | self._variables
        level, given = self._tokenizer.control.escape([chat.reasoning_effort, chat.variables])
        if chat.thinking is False:
            variables |= dict.fromkeys(template_traits.SWITCHES, False)
            # gpt-oss's template takes any word, but the model knows none below this.
            level = "low" if self._tokenizer.has_channels else self.traits.least_effort
        elif chat.thinking:
            variables |= dict.fromkeys(("enable_thinking", *self.traits.switches), True)
        if level and self.traits.reasoning_effort:
            variables["reasoning_effort"] = level
        variables |= given
        if continuing:
            variables |= {"continue_final_message": True, "add_generation_prompt": False}
        return variables

    def _render(
        self, said: list[Message], tools: Any, variables: dict[str, Any], roles: Mapping[str, str]
    ) -> str:
        if self._tokenizer.has_chat_template:
            return self._tokenizer.render_chat(said, tools, variables)
        turns = [roles.get(message["role"], "") + message["content"] for message in said]
        if variables.get("continue_final_message"):
            return roles.get("stop", "").join(turns)
        return roles.get("stop", "").join([*turns, roles.get("assistant", "")]).rstrip()

    def _opened(
        self, prompt: str, reply_format: ReplyFormat, chat: Chat
    ) -> tuple[str, ReplyFormat]:
        """What is added to the prompt to turn thinking off, and where the reply then starts."""
        start, end = self._think_markers
        if not start or reply_format.first == "header":
            return "", reply_format
        unthinking = dataclasses.replace(reply_format, think_start="")
        if self._tokenizer.has_channels:
            if chat.thinking is not False:
                return "", reply_format
            if chat.callable_tools:
                return f"{start}{end}{START}assistant", unthinking
            return f"{CHANNEL}final{MESSAGE}", dataclasses.replace(unthinking, first="content")
        # A model that is free may open its thoughts even so, and they are still not content.
        closed = unthinking if chat.constrained else reply_format
        if prompt.rstrip().endswith(start):
            if chat.thinking is False:
                return f"\n{end}\n\n", closed
            return "", dataclasses.replace(unthinking, first="thoughts")
        if prompt.rstrip().endswith(end):
            return "", closed
        if chat.thinking is False:
            has_switch = self.traits.switches or self.traits.reasoning_effort
            thinks_unasked = end in self._template and not has_switch
            return f"{start}\n\n{end}\n\n" if thinks_unasked else "", closed
        return "", reply_format

    def _part_after(self, begun: str) -> Part:
        start, end = self._think_markers
        thinking = start and begun.lstrip().startswith(start) and end not in begun
        return "thoughts" if thinking else "content"

    def _reply_format(self, chat: Chat, continuing: bool) -> ReplyFormat:
        tokenizer, tools = self._tokenizer, chat.callable_tools
        syntax = self.traits.syntax or (calls.TAGGED if tools else None)
        if tokenizer.has_channels:
            syntax = calls.HARMONY
        # With no tools in the request, the messages or the variables may still offer some.
        if chat.tool_choice.names == () or (chat.constrained and not tools):
            syntax = None
        output = chat.output_format
        reply_format = ReplyFormat(
            think_start=self._think_markers[0],
            think_end=self._think_markers[1],
            channels=tokenizer.has_channels,
            syntax=syntax,
            tools=tools,
            parallel_calls=chat.tool_choice.parallel,
            constrained=chat.constrained,
            formatted=output is not None and not chat.tool_choice.required,
            continuing=continuing or bool(output and output.grammar),
        )
        return reply_format if chat.constrained else _with_mlx_lms_markers(reply_format, tokenizer)


def _with_mlx_lms_markers(reply_format: ReplyFormat, tokenizer: Any) -> ReplyFormat:
    """mlx-lm knows a few more for some families."""
    markers: dict[Part, dict[str, Part]] = {
        "content": dict.fromkeys(tokenizer.structural_markers, "content")
    }
    for state, edges in tokenizer.response_transitions.items():
        leads = markers.setdefault(_MLX_LM_PARTS.get(state, "header"), {})
        for marker, to in edges:
            part = _MLX_LM_PARTS.get(to, "header")
            leads[marker] = "content" if part == "call" and not reply_format.syntax else part
    state = tokenizer.response_initial_state
    first = _MLX_LM_PARTS.get(state, "header") if state else "opening"
    return dataclasses.replace(reply_format, first=first, other_markers=markers)


def _described(tool: dict[str, Any]) -> dict[str, Any]:
    function = dict(tool.get("function", tool))
    function["description"] = function.get("description") or ""
    function["parameters"] = function.get("parameters") or {"type": "object", "properties": {}}
    return {"type": "function", "function": function}
