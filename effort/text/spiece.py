"""SentencePiece model files."""

from pathlib import Path
from typing import Any, NamedTuple

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

from effort.errors import EffortError
from effort.io import files


class Piece(NamedTuple):
    text: str
    score: float
    kind: int  # GGUF's token types have the same numbers


class SentencePiece(NamedTuple):
    pieces: list[Piece]
    algorithm: str
    space_prefix: bool
    normalizes: bool


def read_proto(path: Path) -> Any:
    files.refuse_lfs_pointer(path)
    data = path.read_bytes()
    try:
        # Protobuf alone takes an empty file, or one that is cut after any piece, for a model.
        sentencepiece.SentencePieceProcessor().LoadFromSerializedProto(data)
        proto = ModelProto.FromString(data)
        if not proto.HasField("normalizer_spec") or any(
            isinstance(piece.piece, bytes) for piece in proto.pieces
        ):
            raise ValueError
    except (RuntimeError, ValueError):
        raise EffortError(f"{path} is damaged, or is not a SentencePiece model") from None
    return proto


def read(path: Path) -> SentencePiece:
    proto = read_proto(path)
    normalizer = proto.normalizer_spec
    return SentencePiece(
        [Piece(piece.piece, piece.score, piece.type) for piece in proto.pieces],
        algorithm=TrainerSpec.ModelType.Name(proto.trainer_spec.model_type).lower(),
        space_prefix=normalizer.add_dummy_prefix,
        normalizes=bool(normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces),
    )
