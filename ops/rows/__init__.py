"""Batches and stages, and the row steps before and after a graph, such as decoding."""
