"""The backend for GPUs. Describing and validating kernels needs no driver."""
