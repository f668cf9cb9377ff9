"""The process that joins a pool and runs its tasks."""
