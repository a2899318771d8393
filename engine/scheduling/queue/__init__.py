"""Every request goes through this folder: it becomes a job in a lane, is admitted fairly, and ends in a future."""
