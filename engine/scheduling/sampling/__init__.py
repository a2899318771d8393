"""This folder holds one tenant's lane for samples, their sampling records, and the limits on open rollouts."""
