"""Convert language models to bucket files, and run them with an effort dial."""

import importlib
from typing import TYPE_CHECKING, Any

from effort.errors import EffortError
from effort.version import __version__

if TYPE_CHECKING:
    from effort import formats, reference
    from effort.exchange.export import export
    from effort.quality.evaluation import evaluate
    from effort.quality.inspection import inspect, verify
    from effort.runtime.loading import load
    from effort.runtime.matrices import bucket_mul, load_matrix

__all__ = [
    "EffortError", "__version__", "bucket_mul", "evaluate", "export", "formats", "inspect",
    "load", "load_matrix", "reference", "verify",
]  # fmt: skip

# The runtime takes seconds to import, and `--help` does not even need NumPy.
_FUNCTIONS = {
    "load": "runtime.loading",
    "bucket_mul": "runtime.matrices",
    "load_matrix": "runtime.matrices",
    "inspect": "quality.inspection",
    "verify": "quality.inspection",
    "evaluate": "quality.evaluation",
    "export": "exchange.export",
}


def __getattr__(name: str) -> Any:
    if name in ("formats", "reference"):
        return importlib.import_module(f"effort.{name}")
    if name in _FUNCTIONS:
        return getattr(importlib.import_module(f"effort.{_FUNCTIONS[name]}"), name)
    raise AttributeError(f"module 'effort' has no attribute {name!r}")
