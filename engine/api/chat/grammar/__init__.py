"""Writes the grammar that sampling is held to, and sees that it is safe to compile."""
