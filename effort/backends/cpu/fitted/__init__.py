"""Fitted on the CPU. Its layout differs from Planes', since it is read whole, bucket by bucket."""
