"""Bucket folders whose models say what a test needs them to."""

import re

from effort.convert import convert
from tests import mistral_tokenizers, models


def follow(folder, following):
    """Convert a checkpoint whose layers add little, and whose head maps each token to the next."""

    def script(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                tensor *= 1e-3  # not 0, of which no row would be read
            elif "layers" not in name:
                tensor.fill_(name == "model.norm.weight")
        tensors["model.embed_tokens.weight"] += 0.01
        for place, (token, then) in enumerate(following.items()):
            tensors["model.embed_tokens.weight"][token, place] = 1
            tensors["lm_head.weight"][then, place] = 4

    models.edit_tensors(folder, script)
    convert(folder, folder, q8=True, quiet=True)
    return folder


def _spell(text, pieces, used):
    """Tokens for the text, the longest first, and none of them twice."""
    tokens = []
    while text:
        fitting = ((size, t) for size in range(16, 0, -1) for t in pieces.get(text[:size], ()))
        size, token = next(pair for pair in fitting if pair[1] not in (*used, *tokens))
        tokens, text = [*tokens, token], text[size:]
    return tokens


def scripted(folder, scripts):
    """A bucket folder with Mistral's v3 tokenizer, which says `scripts[piece]` after each piece."""
    vocabulary = mistral_tokenizers.reference("v3").instruct_tokenizer.tokenizer.vocab()
    pieces = {}
    for token, piece in enumerate(vocabulary):
        text = chr(int(piece[3:5], 16)) if re.fullmatch("<0x[0-7].>", piece) else piece
        pieces.setdefault(text.replace("▁", " "), []).append(token)
    following = {pieces[cue][0]: None for cue in scripts}
    for cue, text in scripts.items():
        tokens = _spell(text, pieces, set(following))
        following |= zip([pieces[cue][0], *tokens], [*tokens, 2], strict=True)
    return follow(mistral_tokenizers.save_model(folder, "v3"), following)
