"""Files that other runtimes load: MLX folders and GGUF files."""
