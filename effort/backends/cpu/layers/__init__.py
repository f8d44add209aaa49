"""What lies between the products of a decoder, so that a token never has to leave the kernels.

Every width is a multiple of `LANES`. A stride is the distance between two vectors' rows. No kernel
lets one token's result depend on which others are in the pass.
"""

LANES = 8
