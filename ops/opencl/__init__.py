"""The backend for GPUs. Only `device`, `devices` and `programs` need a driver."""
