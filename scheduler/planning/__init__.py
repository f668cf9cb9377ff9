"""Partitioning, placement, routing and task sizes, as pure functions."""
