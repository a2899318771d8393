"""The machine and the process: limits, logs, the toolchain, heartbeats and folders on the disk."""
