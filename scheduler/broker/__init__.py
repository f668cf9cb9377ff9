"""A pool's Redis: its address, the link to it, and the server itself."""
