"""`--counts`: a list on the command line, in JSON, or as PowerInfer's solver pickles it."""

import io
import json
import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np

from effort.errors import EffortError
from effort.io import files

_MAX_FILE_BYTES = 1 << 20
_PICKLE_START = b"\x80"


def is_inline(argument: str) -> bool:
    return bool(re.fullmatch(r"[-+0-9.,\s\[\]]+", argument))


def read(argument: str) -> list[int]:
    if is_inline(argument):
        numbers = re.split(r"\s*,\s*|\s+", argument.strip("[], \t\n"))
        return _checked(
            [int(n) if re.fullmatch("[0-9]{1,9}", n) else n for n in numbers], "--counts"
        )
    path = files.expand(argument)
    if not path.is_file():
        raise EffortError(f"--counts takes a list such as 5,6,7 or a file, and {path} is neither")
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise EffortError(f"{path} is too large for a list of counts")
    data = path.read_bytes()
    if data.startswith(_PICKLE_START) or path.suffix in (".pkl", ".pickle"):
        return _checked(_unpickle(data, path), str(path))
    try:
        return _checked(json.loads(files.read_text(path)), str(path))
    except (ValueError, RecursionError) as error:
        raise EffortError(f"{path} is not valid JSON: {error}") from None


def _checked(values: Any, where: str) -> list[int]:
    if not isinstance(values, list | tuple):
        raise EffortError(f"{where} must hold a list with one count per layer, such as [5, 6, 7]")
    for layer, value in enumerate(values):
        if type(value) not in (int, float) or not 0 <= value < 2**31 or value % 1:
            small = isinstance(value, int) and abs(value) < 2**64
            plain = small or isinstance(value, str | float | None)  # others can print without end
            shown = f"{value!r:.40}" if plain else f"this {type(value).__name__}"
            raise EffortError(f"{where}: layer {layer} needs a whole number from 0, not {shown}")
    return [int(value) for value in values]


class _NumberType:
    """Stands in for the `numpy.dtype` of a pickled number."""

    def __init__(self, code: str, *_: object) -> None:
        self.code, self.order = code, "<"

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = ">" if state[1] == ">" else "<"


def _number(kind: _NumberType, data: bytes) -> object:
    if not re.fullmatch("[iuf][1248]", kind.code):
        raise ValueError("not a number")
    return np.frombuffer(data, kind.order + kind.code).item()


class _Unpickler(pickle.Unpickler):
    """The solver's counts are NumPy numbers. Those are rebuilt here, and nothing is imported."""

    def find_class(self, module: str, name: str) -> Any:
        stand_ins = {
            "numpy.dtype": lambda *arguments: _NumberType(*arguments),
            "numpy.core.multiarray.scalar": lambda *arguments: _number(*arguments),
            "numpy._core.multiarray.scalar": lambda *arguments: _number(*arguments),
            "_codecs.encode": lambda text, _: text.encode("latin-1"),  # protocol 2's bytes
        }  # fresh functions, since a pickle can set the attributes of what it is given
        if f"{module}.{name}" not in stand_ins:
            raise EffortError(f"names {module:.60}.{name:.60}, and loading it could run code")
        return stand_ins[f"{module}.{name}"]


def _unpickle(data: bytes, path: Path) -> Any:
    try:
        return _Unpickler(io.BytesIO(data)).load()
    except EffortError as error:
        raise EffortError(f"{path} {error}: save a plain list of numbers") from None
    except Exception:  # pickle has no one error for a damaged file
        raise EffortError(f"{path} is damaged, or is not a pickled list of numbers") from None
