"""The backend that others are tested against. It runs `compiler/evaluation.py`, op by op."""
