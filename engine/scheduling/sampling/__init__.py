"""One tenant's lane for samples."""
