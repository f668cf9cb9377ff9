"""Graphs, their specialisation, and the backends that run them. No Redis or Celery here."""
