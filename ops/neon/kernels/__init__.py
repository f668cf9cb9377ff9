"""Numba source. Only the compiler's process imports it.

A kernel is named `module.function`. That function takes the variant, such as a tile's size, and
returns `kernel(arguments, part, scratch)`. Sizes are arguments, so a new shape compiles nothing.
"""
