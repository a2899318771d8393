"""Tenants' weights between forward passes: their slots, their published versions, and checkpoints."""
