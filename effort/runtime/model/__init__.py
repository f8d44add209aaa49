"""Bucket layers in mlx-lm's graphs."""
