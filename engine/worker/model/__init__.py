"""Loads the base model with transformers, and runs batches of many adapters through it."""
