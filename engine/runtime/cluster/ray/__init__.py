"""Bundles as Ray actors in a placement group. Importing `connection` does not import Ray."""
