"""The loops of a fit that BLAS lacks, whose twins are in `calibrate.arithmetic`, and a decoder."""
