"""The loops of a fit that BLAS lacks. Their twins are in `quantize.arithmetic`."""
