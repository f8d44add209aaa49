"""The route of a model whose products run on the GPU."""
