"""The read-only status page of a pool, and its metrics."""
