"""Chooses a precision by measuring it on a sample of rows, and keeps the choice for the job."""
