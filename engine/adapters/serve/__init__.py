"""What the server process does with adapters' files. Nothing here imports torch."""
