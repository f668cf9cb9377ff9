"""The specification: each primitive in plain NumPy."""
