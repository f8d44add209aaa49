"""A chat template from which llama.cpp gets the ids that the model was trained on.

With a SentencePiece vocabulary, llama.cpp puts a space after every special token. Where a template
spells that space too, it would be there twice.
"""

import json
import re
from typing import Any

from gguf import TokenType

from effort.errors import EffortError
from effort.io.progress import Progress
from effort.text.mistral_vocabulary import flatten
from effort.text.tokenizer_files import TokenizerFiles, blaming
from effort.writers.gguf.vocabulary import GgufVocabulary

_SAMPLE = [{"role": role, "content": "Text"} for role in ("user", "assistant", "user")]


def for_llama_cpp(
    found: TokenizerFiles, vocabulary: GgufVocabulary, roles: dict[str, str], progress: Progress
) -> Any:
    """A text, a list of named ones, or None. `roles` has the texts of `bos`, `eos` and so on."""
    try:
        template = found.template()
    except EffortError as error:
        progress.warn(str(error))
        return None
    if not template or not vocabulary.space_prefix:
        return template
    steps = flatten(found.described.get("pre_tokenizer"), "pretokenizers")
    schemes = {step.get("prepend_scheme") for step in steps}
    spaces_first_only = "first" in schemes or (
        not found.is_mistrals and found.settings.get("legacy") is False
    )
    if not (found.is_mistrals or spaces_first_only):
        return template  # its own tokenizer adds the same spaces
    kinds = (TokenType.CONTROL, TokenType.USER_DEFINED)
    special = [piece.text for piece in vocabulary.pieces.values() if piece.kind in kinds]
    warnings: dict[str, None] = {}

    def adapted(text: str) -> str:
        used = [t for t in special if t.strip() and (t in text or t in roles.values())]
        try:
            runs = _runs_after(used, text, roles)
        except EffortError as error:
            warnings[f"{error}; llama.cpp may see an extra space after special tokens"] = None
            return text
        unspaced = [token for token, run in runs if not run.startswith(" ")]
        if unspaced and spaces_first_only:
            warnings[f"llama.cpp puts an extra space after {unspaced[0]} in a chat"] = None
        if len(unspaced) == len(runs):
            return text
        note = "llama.cpp puts a space after each special token, so the file's chat template "
        warnings[note + "leaves out its own: do the same in prompts that you write"] = None
        return _without_spaces(text, used)

    if isinstance(template, str):
        template = adapted(template)
    else:
        template = [entry | {"template": adapted(entry["template"])} for entry in template]
    for warning in warnings:
        progress.warn(warning)
    return template


def _runs_after(tokens: list[str], template: str, roles: dict[str, str]) -> list[tuple[str, str]]:
    """In a sample chat, each of these tokens that text follows, and that text."""
    from transformers.utils.chat_template_utils import render_jinja_template

    names = {f"{role}_token": text for role, text in roles.items()}
    with blaming("the chat template fails on a sample chat"):
        (text,), _ = render_jinja_template(
            [_SAMPLE], chat_template=template, add_generation_prompt=True, **names
        )
    parts = re.split(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})", text)
    return [(token, run) for token, run in zip(parts[1::2], parts[2::2], strict=True) if run]


def _without_spaces(template: str, tokens: list[str]) -> str:
    """The line break and the empty text keep Jinja from trimming the template's own ends."""
    pairs = (json.dumps([f"{token} ", token], ensure_ascii=False)[1:-1] for token in tokens)
    filters = "".join(f" | replace({pair})" for pair in pairs)
    body = template.removesuffix("\n")
    return f"{{% set spelled %}}\n{body}{{{{ '' }}}}{{% endset %}}{{{{ spelled{filters} }}}}"
