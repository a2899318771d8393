"""Deals with the operating system: resource limits, logs, the toolchain, heartbeats and folders on the disk."""
