"""The input of one pass."""
