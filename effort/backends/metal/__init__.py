"""The Metal back end: the bodies in `kernels/`, launched through MLX."""
