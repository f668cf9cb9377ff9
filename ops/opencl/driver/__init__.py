"""Devices, programs and launches: the only code that calls PyOpenCL."""
