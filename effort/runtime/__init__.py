"""Running bucket files: mlx-lm's model graphs, with bucket layers in them."""
