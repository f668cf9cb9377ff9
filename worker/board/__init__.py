"""What a board has and whether it works: the probe, the self-test and `doctor`."""
