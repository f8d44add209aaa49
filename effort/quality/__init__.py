"""What a bucket folder is worth: decoding errors, and divergence from the source."""
