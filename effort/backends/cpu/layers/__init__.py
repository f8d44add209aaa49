"""Norms, attention, activations and routers: what lies between a decoder's matmuls.

Every width is a multiple of `LANES`. No token's result depends on which others are in the pass.
"""

LANES = 8
