"""Turns a description of a launch into OpenCL C and packed arguments. It needs no driver."""
