"""Records what planning does with sizes, so that a plan for other sizes is only that arithmetic."""
