"""Reads what can be known about a base model from its files, without torch and without loading its weights."""
