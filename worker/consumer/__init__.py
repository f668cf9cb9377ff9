"""The child process of a slot: a Celery worker that fetches, computes, commits and sends tasks."""
