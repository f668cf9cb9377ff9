"""A job's results on their way to a file."""
