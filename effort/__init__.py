"""Convert language models to bucket files, and run them with an effort dial."""

from effort.errors import EffortError

__version__ = "0.1.0"
__all__ = ["EffortError", "__version__"]
