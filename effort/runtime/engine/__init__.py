"""Sequences, and the step that advances them all."""
