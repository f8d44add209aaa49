"""Each family's markers, with a short template that takes, drops and refuses what its own does."""

import functools
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import tokenizers
from mistral_common.integrations.chat_templates.chat_templates import generate_chat_template
from mistral_common.tokens.tokenizers.base import TokenizerVersion

from effort.io.folders import Folder
from effort.text.tokenizer import load_tokenizer

OSLO = '{"city": "Oslo"}'


class Dialect(NamedTuple):
    template: str | None
    markers: str  # the first ends a turn
    call: str  # of `clock`, with OSLO
    thinking: str = "{}"  # "Easy." as thoughts, around what follows them
    answer: str = "{}"


def _mistral(version, thinks=False):
    version = TokenizerVersion(version)
    return generate_chat_template(
        False, version, False, False, thinks, None, False, True, None, None, None
    )


_MISTRAL_MARKERS = """</s> <s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_CALLS]
    [TOOL_RESULTS] [/TOOL_RESULTS]"""

# One call a turn, and no marker before it.
_LLAMA = """
{%- if tools %}Functions: {{ tools | tojson }}<|eot_id|>{% endif %}
{%- for m in messages %}
  {%- if m.tool_calls and m.tool_calls[1:] %}{{ raise_exception("one call at a time") }}{% endif -%}
  <|start_header_id|>{{ m.role }}<|end_header_id|>
  {%- for c in m.tool_calls -%}
    {"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}
  {%- else %}{{ m.content }}{% endfor %}<|eot_id|>
{%- endfor %}
{%- if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>{% endif %}"""

_CHATML = """
{%- if tools %}Write <tool_call>{"name": N, "arguments": A}</tool_call>: {{ tools | tojson }}
{%- endif %}
{%- for m in messages %}
  {%- if m.role == "system" and not loop.first %}LATE_SYSTEM{% endif -%}
  <|im_start|>{{ m.role }} {{ m.content }}CALLS<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
  {%- if enable_thinking is false %}<think></think>{% else %}OPENING{% endif %}
{%- endif %}"""
_CHATML_MARKERS = "<|im_end|> <|im_start|> <think> </think> <tool_call> </tool_call>"
_JSON_CALLS = """{% for c in m.tool_calls %}{% set tool_call = c.function %}<tool_call>
{"name": "{{ tool_call.name }}", "arguments": {{ tool_call.arguments | tojson }}}
</tool_call>{% endfor %}"""
_XML_CALLS = """{% for c in m.tool_calls %}<tool_call>
<function={{ c.function.name }}>{% for key, value in c.function.arguments | items -%}
<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function></tool_call>{% endfor %}"""


def _chatml(calls="", late_system="", opening=""):
    return (
        _CHATML.replace("CALLS", calls)
        .replace("LATE_SYSTEM", late_system)
        .replace("OPENING", opening)
    )


# No system message, no tools, and the two roles must take turns.
_GEMMA_2 = """
{%- for m in messages %}
  {%- if m.role != loop.cycle("user", "assistant") %}{{ raise_exception("take turns") }}{% endif -%}
  <start_of_turn>{{ m.role }} {{ m.content }}<end_of_turn>
{%- endfor %}
{%- if add_generation_prompt %}<start_of_turn>assistant{% endif %}"""

_GEMMA_4 = """
{%- if tools %}<|tool>{{ tools | tojson }}<tool|>{% endif %}
{%- for m in messages %}<|turn>{{ m.role }} {{ m.content }}
  {%- for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{
    {%- for key, text in c.function.arguments | items %}{{ key }}:<|"|>{{ text }}<|"|>{% endfor -%}
  }<tool_call|>{% endfor %}<turn|>
{%- endfor %}
{%- if add_generation_prompt %}<|turn>model
  {%- if enable_thinking is false %}<|channel>thought<channel|>{% endif %}
{%- endif %}"""

# It shows a turn's first call only, needs a description of each tool, and has no switch.
_GPT_OSS = """<|start|>system<|message|>Reasoning: {{ reasoning_effort or "medium" }}
{%- for t in tools or [] %}{{ " // " + t.function.description }} {{ t.function.name }}
{%- endfor %}<|end|>
{%- for m in messages %}
  {%- if "<|channel|>" in m.content and m.role == "assistant" %}{{ raise_exception("markers") }}
  {%- elif m.tool_calls %}{% set f = m.tool_calls[0].function -%}
    <|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>
    {{- f.arguments | tojson }}<|call|>
  {%- elif m.role == "assistant" -%}
    <|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>
  {%- elif m.role != "system" or loop.first -%}
    <|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""

TAGGED = f'<tool_call>\n{{"name": "clock", "arguments": {OSLO}}}\n</tool_call>'
_THINK = "<think>\nEasy.\n</think>\n\n{}"
DIALECTS = {
    "mistral": Dialect(
        _mistral("v3"), _MISTRAL_MARKERS, f'[TOOL_CALLS][{{"name": "clock", "arguments": {OSLO}}}]'
    ),
    "magistral": Dialect(
        _mistral("v13", thinks=True),
        f"{_MISTRAL_MARKERS} [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [ARGS] [THINK] [/THINK]",
        f"[TOOL_CALLS]clock[ARGS]{OSLO}",
        "[THINK]Easy.[/THINK]{}",
    ),
    "llama3": Dialect(
        _LLAMA,
        "<|eot_id|> <|start_header_id|> <|end_header_id|> <|python_tag|>",
        f'{{"name": "clock", "parameters": {OSLO}}}',
    ),
    "qwen3": Dialect(_chatml(_JSON_CALLS), _CHATML_MARKERS, TAGGED, _THINK),
    "qwen3.5": Dialect(  # its prompt opens the thoughts
        _chatml(_XML_CALLS, '{{ raise_exception("one system message") }}', "<think>\n"),
        _CHATML_MARKERS,
        "<tool_call>\n<function=clock>\n<parameter=city>\nOslo\n</parameter>\n</function>\n"
        "</tool_call>",
        _THINK.removeprefix("<think>\n"),
    ),
    "smollm3": Dialect(_chatml(late_system="{% continue %}"), _CHATML_MARKERS, TAGGED, _THINK),
    "gemma2": Dialect(_GEMMA_2, "<end_of_turn> <start_of_turn>", TAGGED),
    "gemma4": Dialect(
        _GEMMA_4,
        '<turn|> <|turn> <|tool> <tool|> <|tool_call> <tool_call|> <|"|> <|channel> <channel|>',
        '<|tool_call>call:clock{city:<|"|>Oslo<|"|>}<tool_call|>',
        "<|channel>thought\nEasy.<channel|>{}",
    ),
    "gpt-oss": Dialect(
        _GPT_OSS,
        "<|return|> <|call|> <|start|> <|end|> <|channel|> <|message|> <|constrain|>",
        f"<|channel|>commentary to=functions.clock <|constrain|>json<|message|>{OSLO}",
        "<|channel|>analysis<|message|>Easy.<|end|><|start|>assistant{}",
        "<|channel|>final<|message|>{}",
    ),
    "base": Dialect(None, "</s>", TAGGED),
}
THINKERS = [name for name, dialect in DIALECTS.items() if dialect.thinking != "{}"]


def save_tokenizer(folder, template, markers):
    """A token for each byte, and one for each marker."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    letters = {letter: number for number, letter in enumerate(sorted(byte_level.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(markers)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "TokenizersBackend", "chat_template": template}
    settings |= {"eos_token": markers[0], "bos_token": "<s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def tokenizer_with(template, markers):
    with tempfile.TemporaryDirectory() as folder:
        save_tokenizer(Path(folder), template, markers)
        return load_tokenizer(Folder(Path(folder)), {"model_type": "llama"})


@functools.cache
def tokenizer_of(name):
    return tokenizer_with(DIALECTS[name].template, DIALECTS[name].markers.split())
