"""FP16 and Q8 on the CPU."""
