"""Runs architectures that have no native layers through transformers' own, on padded batches."""
