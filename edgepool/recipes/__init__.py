"""What is added around a model for a kind of input or result."""
