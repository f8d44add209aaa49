"""Tools, choices of them and output formats, as OpenAI's two APIs write them."""

from typing import Any

from effort.serve.failures import ApiError, unsupported
from effort.serve.fields import Json
from effort.text.grammars import ANY_OBJECT
from effort.text.tools import OutputFormat, Tool, ToolChoice


def _function(tool: Any, param: str) -> Json:
    """Chat Completions nests a function's fields, and Responses does not."""
    if isinstance(tool, dict) and (kind := tool.get("type") or "function") != "function":
        raise unsupported(f"a tool of the type {kind!s:.60}", param)
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ApiError(f"{param}: a tool needs a name", param)
    return function


def read_tool(definition: Json) -> Tool:
    function = _function(definition, "tools")
    name, parameters = function["name"], function.get("parameters") or {}
    if not (name and isinstance(parameters, dict)):
        raise ApiError("tools: a tool needs a name, and a JSON Schema as its parameters", "tools")
    return Tool(name, parameters, bool(function.get("strict")), definition)


def tool_of(name: Any, description: Any, parameters: Any, strict: Any) -> Tool:
    """From another API's fields, to the definition that templates know."""
    function = {"name": name, "description": description or "", "parameters": parameters or {}}
    return read_tool({"type": "function", "function": function})._replace(strict=bool(strict))


def read_choice(choice: str | Json, parallel: bool) -> ToolChoice:
    if choice == "none":
        return ToolChoice(names=())
    if choice in ("auto", "required", "any"):  # the last is Mistral's word for the second
        return ToolChoice(required=choice != "auto", parallel=parallel)
    if not isinstance(choice, dict):
        raise ApiError("tool_choice must be auto, none, required or an object", "tool_choice")
    if choice.get("type") != "allowed_tools":
        name = _function(choice, "tool_choice")["name"]
        return ToolChoice((name,), required=True, parallel=False)
    allowed = choice.get("allowed_tools", choice)
    if not (isinstance(allowed, dict) and isinstance(allowed.get("tools"), list)):
        raise ApiError("tool_choice: allowed_tools needs a list of tools", "tool_choice")
    if (mode := allowed.get("mode") or "auto") not in ("auto", "required"):
        raise ApiError("tool_choice: the mode must be auto or required", "tool_choice")
    names = tuple(_function(tool, "tool_choice")["name"] for tool in allowed["tools"])
    return ToolChoice(names, required=mode == "required", parallel=parallel)


def shown(tools: list[Tool], choice: ToolChoice) -> list[Tool]:
    """A model that must call one tool, or none, does better when it is not told of others."""
    if choice.names == () or (choice.names and choice.required and len(choice.names) == 1):
        return [tool for tool in tools if tool.name in choice.names]
    return tools


def read_format(given: Json, param: str) -> OutputFormat | None:
    kind = given.get("type", "text")
    if kind == "text":
        return None
    if kind not in ("json_object", "json_schema"):
        raise unsupported(f"a format of the type {kind!s:.60}", param)
    holder = given.get("json_schema") or given  # only Chat Completions nests the schema
    schema = holder.get("schema") if isinstance(holder, dict) else None
    if kind == "json_object" and not schema:
        return OutputFormat(ANY_OBJECT)
    if not isinstance(schema, dict):
        raise ApiError(f"{param} needs a JSON Schema under the key schema", param)
    return OutputFormat(schema)
