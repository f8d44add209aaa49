"""Fitted matrices: their layout in memory, their product and their decoding."""
