"""Files and the terminal: safetensors streams, atomic writes, the Hub, progress."""
