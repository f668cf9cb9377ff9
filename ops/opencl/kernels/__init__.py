"""OpenCL C source."""
