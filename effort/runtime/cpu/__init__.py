"""A whole pass over a model as one program for the CPU's threads."""
