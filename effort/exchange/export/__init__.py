"""Writing a model for other runtimes: one module a target format."""
