"""This folder holds one tenant's lane for samples."""
