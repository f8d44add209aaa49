"""The back end for machines without Metal: numba, on explicit vectors."""
