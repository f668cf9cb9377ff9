"""The backend interface and registry, and what runs a graph on a backend."""
