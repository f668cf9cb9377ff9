"""Models the cycles that edgepool and its peers take on Arm cores. No figure here is timed."""
