"""A private pool: a Redis and workers that live as long as one process."""
