"""The tokenizer, chat template and generation settings in a GGUF file, as Hugging Face's files."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from tokenizers import processors

from effort.checkpoint.gguf.keys import Keys
from effort.checkpoint.gguf.vocabulary import TokenList
from effort.families.values import Config
from effort.io import files

_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
_STOPS = (
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<end_of_turn>",
    "<eos>", "</s>", "<|return|>", "<|call|>", "<turn|>", "<|tool_response>", "<|end|>",
)  # fmt: skip
SAMPLING = {
    "temp": ("temperature", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "penalty_repeat": ("repetition_penalty", float),
}


def read(values: Mapping[str, Any], where: str) -> tuple[dict[str, bytes], Config]:
    """The files by name, and the token ids for the config."""
    keys = Keys(values, "tokenizer.ggml.", where)
    if keys.get("model", str, "none") in ("none", "no_vocab"):
        return {}, {}
    tokens = TokenList(keys)
    ids = {}
    for role in (*_ROLES, "eot", "eom"):
        number = keys.get(f"{role}_token_id", int, None)
        if number is not None and number >= len(tokens.texts):
            raise keys.refusal(f"{role}_token_id", f"there are {len(tokens.texts)} tokens")
        if number is not None:
            ids[role] = number

    # transformers would make an ordinary token special once it had a role.
    named = {role: n for role, n in ids.items() if role in ("bos", "eos") or tokens.is_added(n)}
    settings: Config = {
        f"{_ROLES[r]}_token": tokens.texts[n] for r, n in named.items() if r in _ROLES
    }
    settings |= {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
    }
    if template := _template(Keys(values, "tokenizer.", where)):
        settings["chat_template"] = template
    described = tokens.described() | {"post_processor": _additions(keys, tokens, ids)}
    if strips_spaces(Keys(values, "general.", where).get("name", str, "")):
        for token in described["added_tokens"]:
            token["rstrip"] = token["content"] not in ("<unk>", "<s>", "<|endoftext|>")

    stops = [named[role] for role in ("eos", "eot", "eom") if role in named]
    added = {token["content"]: token["id"] for token in described["added_tokens"]}
    stops += [added[text] for text in stops_by_name(added)]
    generation = {"bos_token_id": ids.get("bos"), "eos_token_id": list(dict.fromkeys(stops))}
    generation |= _sampling(Keys(values, "general.sampling.", where))
    if "suppress_tokens" in keys:
        generation["suppress_tokens"] = keys.get("suppress_tokens", np.ndarray).tolist()
    found = {
        "tokenizer.json": json.dumps(described, ensure_ascii=False).encode(),
        "tokenizer_config.json": files.json_bytes(settings),
        "generation_config.json": files.json_bytes(generation),
    }
    return found, {f"{_ROLES[role]}_token_id": ids.get(role) for role in ("bos", "eos", "padding")}


def strips_spaces(model_name: str) -> bool:
    """Whether llama.cpp drops the white space after added tokens, as Phi-3's tokenizer does."""
    return bool(re.search("phi-?3", model_name.lower()))


def stops_by_name(tokens: Collection[str]) -> list[str]:
    """Those at which llama.cpp stops though no key lists them."""
    goes_on = "<|end|>" if "<|return|>" in tokens else None  # in gpt-oss, with another message
    return [text for text in tokens if text in _STOPS and text != goes_on]


def _template(keys: Keys) -> Any:
    """A text, a list of named ones, or None."""
    default = keys.get("chat_template", str, None)
    others = sorted(key for key in keys.unread if key.startswith("chat_template."))
    if not others:
        return default
    named = {key.partition(".")[2]: keys.get(key, str) for key in others} | {"default": default}
    return [{"name": name, "template": text} for name, text in named.items() if text]


def _additions(keys: Keys, tokens: TokenList, ids: Mapping[str, int]) -> Any:
    """What is put before and after every text."""
    usual = {"bos": tokens.usually_starts_with_bos, "eos": False}
    added = {r: ids[r] for r in usual if r in ids and keys.get(f"add_{r}_token", bool, usual[r])}
    if not added:
        return None
    # The processor goes by id, so the roles stand for tokens that its syntax could not spell.
    single = [part for part in ("bos", "$A", "eos") if part in added or part == "$A"]
    pair = single + [part.replace("$A", "$B") for part in single]
    return json.loads(processors.TemplateProcessing(single, pair, [*added.items()]).__getstate__())


def _sampling(keys: Keys) -> Config:
    found = {name: keys.get(key, kind) for key, (name, kind) in SAMPLING.items() if key in keys}
    return found | {"do_sample": True} if found.keys() - {"repetition_penalty"} else found
