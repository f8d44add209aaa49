"""A real model calls a tool and then answers with its result, on each of the three APIs.

python -m benchmarks.serving.tools --model BUCKETS [--thinking]
"""

import argparse
import json

import anthropic

from benchmarks.serving import servers

QUESTION = [{"role": "user", "content": "What is the temperature in Oslo right now?"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
NAMED = {"name": "get_temperature", "description": "The current temperature in a city."}
DEGREES = "17.3"  # which no model could guess
RESULT = f"{DEGREES} degrees Celsius"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", required=True, help=servers.MODEL_HELP)
parser.add_argument("--thinking", action="store_true", help="let the model think first")
args = parser.parse_args()
LIMIT, LEVEL = (1000, "low") if args.thinking else (60, "none")


def only(calls, reply):
    if len(calls or ()) != 1:
        raise SystemExit(f"the model did not make one call: {reply}")
    return calls[0]


def chat_completions(server):
    def ask(messages):
        tools = [{"type": "function", "function": NAMED | {"parameters": SCHEMA}}]
        reply = server.client.chat.completions.create(
            model="any", messages=messages, tools=tools, max_tokens=LIMIT, reasoning_effort=LEVEL
        )
        return reply.choices[0].message

    reply = ask(QUESTION)
    call = only(reply.tool_calls, reply)
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    return call.function.name, call.function.arguments, ask([*QUESTION, reply, result]).content


def responses(server):
    def ask(items):
        tools = [{"type": "function", "parameters": SCHEMA} | NAMED]
        return server.client.responses.create(
            model="any",
            input=items,
            tools=tools,
            max_output_tokens=LIMIT,
            reasoning={"effort": LEVEL},
        )

    reply = ask(QUESTION)
    call = only([item for item in reply.output if item.type == "function_call"], reply)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    return call.name, call.arguments, ask([*QUESTION, *reply.output, result]).output_text


def messages(server):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    client = anthropic.Anthropic(base_url=server.url, api_key="none", http_client=direct)

    def ask(said):
        tools = [NAMED | {"input_schema": SCHEMA}]
        thinking = {"type": "adaptive" if args.thinking else "disabled"}
        return client.messages.create(
            model="any", messages=said, tools=tools, max_tokens=LIMIT, thinking=thinking
        ).content

    blocks = ask(QUESTION)
    call = only([block for block in blocks if block.type == "tool_use"], blocks)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    turns = {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}
    words = (block.text for block in ask([*QUESTION, *turns]) if block.type == "text")
    return call.name, json.dumps(call.input), "".join(words)


with servers.serving(args.model) as server:
    for api in (chat_completions, responses, messages):
        name, arguments, answer = api(server)
        print(f"{api.__name__:18}{name}({arguments}) -> {answer!r}", flush=True)
        if name != NAMED["name"] or "Oslo" not in arguments or DEGREES not in (answer or ""):
            raise SystemExit("the call is wrong, or the answer lacks its result")
print("each answer holds the tool's result")
