"""Deals with the operating system: resource limits, logs, the toolchain, heartbeats and folders on the disk.

It also has the fair queue, because the server and the worker both use that.
"""
