"""Starts child processes, talks to them, and notices when they hang or die."""
