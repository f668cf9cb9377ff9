"""Videos and recordings as rows: each file is cut into parents that can be decoded alone."""
