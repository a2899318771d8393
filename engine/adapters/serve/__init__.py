"""Handles adapters' files inside the server process. Nothing here imports torch."""
