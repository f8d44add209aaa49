"""PowerInfer's table of the feed-forward neurons that live on the GPU."""
