"""CSV, JSON Lines, Parquet and plain lines as columns, and columns as a model's inputs."""
