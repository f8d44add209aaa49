"""Planes on the CPU."""
