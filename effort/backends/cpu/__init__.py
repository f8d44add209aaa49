"""The back end for machines without Metal: explicit vectors, compiled by LLVM for this CPU."""
