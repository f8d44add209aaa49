"""An adapter for each wire format: it reads a request, and writes the engine's events."""
