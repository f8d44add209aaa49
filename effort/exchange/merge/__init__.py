"""Combining the tensors of several folders into one."""
