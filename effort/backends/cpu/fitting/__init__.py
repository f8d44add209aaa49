"""The loops of a fit that BLAS does not have. `effort.calibrate.arithmetic` has their twins."""
