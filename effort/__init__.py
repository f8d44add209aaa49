"""Convert language models to bucket files, and run them with an effort dial."""

import importlib
from typing import TYPE_CHECKING, Any

from effort.errors import EffortError

if TYPE_CHECKING:
    from effort.runtime.loading import load
    from effort.runtime.matrices import bucket_mul, load_matrix

__version__ = "0.1.0"
__all__ = ["EffortError", "__version__", "bucket_mul", "load", "load_matrix"]

# The runtime takes seconds to import, and converting does not need it.
_LAZY = {"load": "loading", "bucket_mul": "matrices", "load_matrix": "matrices"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'effort' has no attribute {name!r}")
    return getattr(importlib.import_module(f"effort.runtime.{_LAZY[name]}"), name)
