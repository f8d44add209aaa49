"""Conversions. `driver` runs each; `rounding` and `fitting` are its two methods."""

from effort.pipeline.rounding import run

__all__ = ["run"]
