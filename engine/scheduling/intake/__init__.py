"""Intake checks new runs, samplers and requests, and puts them on the disk before they are acknowledged."""
