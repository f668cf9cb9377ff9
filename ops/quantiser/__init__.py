"""Makes an 8-bit graph of a float one: statistics of sample rows, a scheme, and the pass."""
