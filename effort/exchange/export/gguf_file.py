"""A GGUF file of plain types, with each weight rounded alone."""

from collections.abc import Iterator
from functools import partial

import gguf
import numpy as np

from effort.checkpoint.gguf.tensors import Target
from effort.errors import EffortError
from effort.exchange import streams
from effort.exchange.destination import Destination
from effort.exchange.model import Model
from effort.io.arrays import F32, U8, Spec
from effort.io.progress import Progress
from effort.writers.gguf.header import Header, is_unit, padded, size_of

_Q8_0 = gguf.GGMLQuantizationType.Q8_0
_Q8_0_BLOCK = gguf.GGML_QUANT_SIZES[_Q8_0][0]
_Q8_0_LIMIT = 127 * 65504  # a block's scale is a half


def export(model: Model, dtype: str, out: Destination, progress: Progress) -> int:
    header, wanted = Header(model.folder, model.config, model.source, progress), dtype.upper()
    units = list(filter(is_unit, header.targets))
    narrow = [each.name for each in units if wanted == "Q8_0" and each.shape[-1] % _Q8_0_BLOCK]
    if narrow:
        progress.warn(
            f"{len(narrow)} tensors stay f16, such as {narrow[0]}: "
            f"q8_0 needs rows that are a multiple of {_Q8_0_BLOCK} long"
        )
    types = {each.name: wanted for each in units} | dict.fromkeys(narrow, "F16")
    count = model.config["num_hidden_layers"]
    parts: dict[str, list[streams.Stream]] = {}
    for target in header.targets:
        kind = types.get(target.name, "F32")
        size = size_of(target, kind)
        parts.setdefault(f"layer {target.slots[0].layer + 1}/{count}", []).extend([
            streams.Stream(Spec(U8, (size,)), partial(_pieces, model, target, kind)),
            streams.literal(bytes(padded(size) - size)),
        ])  # fmt: skip
    return streams.write_file(out, header.encode(types, wanted), parts, progress)


def _pieces(model: Model, target: Target, kind: str) -> Iterator[np.ndarray]:
    for slot in target.slots:
        pieces = model.pieces(slot, streams.FLOATS.get(kind.lower(), F32))
        if target.order:  # which needs all the rows at once
            pieces = iter([np.concatenate(list(pieces))])
        for piece in map(target.convert, pieces):
            if kind != "Q8_0":
                yield piece
            elif max(piece.max(), -piece.min()) > _Q8_0_LIMIT:
                raise EffortError(
                    f"{slot.hf_name} holds a value past q8_0's {_Q8_0_LIMIT}: use --dtype f32"
                )
            else:
                with np.errstate(all="ignore"):  # 1 / scale overflows where the scale rounds to 0
                    quantized = gguf.quantize(piece, _Q8_0)
                yield quantized
