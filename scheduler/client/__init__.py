"""A client's side of a pool: admission, upload, download and reports."""
