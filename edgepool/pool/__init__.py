"""The client's side of a pool: it plans jobs, sends rows and collects results."""
