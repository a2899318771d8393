"""The input of one forward pass."""
