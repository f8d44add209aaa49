"""The route of a model whose matmuls run on the GPU."""
