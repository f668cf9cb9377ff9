"""The OpenCL C source of the kernels, which `codegen` puts together into programs."""
