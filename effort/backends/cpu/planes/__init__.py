"""Planes on the CPU. It is laid out by column, so that a row that is not chosen is not read."""
