"""Reserves devices for a runtime, on this machine or on a Ray cluster."""
