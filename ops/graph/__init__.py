"""The graph of layers: building it, rewriting it, and specialising it for given shapes."""
