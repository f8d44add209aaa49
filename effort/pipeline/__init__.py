"""Conversions. `driver` runs each; `rounding` and `fitting` are its two methods."""
