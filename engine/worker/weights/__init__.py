"""Tenants' weights outside a pass: slots, published versions and checkpoints."""
