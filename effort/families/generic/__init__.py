"""Families that are not built in: those of `table`, which run in mlx-lm's own classes.

Only `manifest` is needed to open a bucket folder. Most of the other modules import mlx-lm and
transformers, which takes seconds.
"""
