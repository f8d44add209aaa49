"""SentencePiece model files.

The sentencepiece package checks a file but shows neither a piece's exact type nor the model's
settings without protobuf, so those are read from the wire format.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import sentencepiece

from effort.errors import EffortError
from effort.io import files

_ALGORITHMS = {1: "unigram", 2: "BPE", 3: "word", 4: "character"}
_FIXED_LENGTHS = {1: 8, 5: 4}


class Piece(NamedTuple):
    text: str
    score: float
    kind: int  # GGUF's token types have the same numbers


class SentencePiece(NamedTuple):
    pieces: list[Piece]
    algorithm: str
    space_prefix: bool
    normalizes: bool


def read(path: Path) -> SentencePiece:
    """The field numbers and defaults are those of sentencepiece_model.proto."""
    files.refuse_lfs_pointer(path)
    data = path.read_bytes()
    try:
        sentencepiece.SentencePieceProcessor().LoadFromSerializedProto(data)
        fields = list(_fields(data))
        pieces = [_piece(dict(_fields(value))) for number, value in fields if number == 1]
        trainer, normalizer = (dict(_fields(dict(fields).get(n, b""))) for n in (2, 3))
    except (RuntimeError, ValueError, LookupError, TypeError, struct.error):
        raise EffortError(f"{path} is damaged, or is not a SentencePiece model") from None
    return SentencePiece(
        pieces,
        algorithm=_ALGORITHMS.get(trainer.get(3, 1), "unknown"),
        space_prefix=bool(normalizer.get(3, True)),
        normalizes=bool(normalizer.get(2) or normalizer.get(4, True)),
    )


def _piece(fields: dict[int, Any]) -> Piece:
    (score,) = struct.unpack("<f", fields.get(2, bytes(4)))
    return Piece(fields[1].decode(), score, fields.get(3, 1))


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    at = 0

    def varint() -> int:
        nonlocal at
        value = shift = 0
        while True:
            byte, at = data[at], at + 1
            value, shift = value | (byte & 0x7F) << shift, shift + 7
            if byte < 0x80:
                return value

    while at < len(data):
        number, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            yield number, varint()
        else:
            length = varint() if wire_type == 2 else _FIXED_LENGTHS[wire_type]
            yield number, data[at : at + length]
            at += length
