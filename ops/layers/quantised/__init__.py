"""Layers on 8-bit and 16-bit tensors, and their scales and zero points."""
