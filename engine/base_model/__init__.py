"""What can be known about a base model from its files, without loading its weights."""
