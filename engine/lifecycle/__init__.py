"""Runs each base model's state machine: it queues the events, and carries out the effects."""
