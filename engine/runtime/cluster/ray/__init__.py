"""Runs each bundle as a Ray actor in a placement group. Importing `connection` does not import Ray."""
