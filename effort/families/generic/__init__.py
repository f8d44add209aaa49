"""Families that are not built in: whatever the installed mlx-lm has a class for.

Only `manifest` is needed to open a bucket folder. The other modules import mlx-lm and
transformers, which takes seconds.
"""
