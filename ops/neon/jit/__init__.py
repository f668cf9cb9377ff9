"""Turns Numba source into cached machine code, and calls it."""
