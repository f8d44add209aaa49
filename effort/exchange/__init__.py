"""What export, merge and split share: their inputs as streams, and their outputs."""
