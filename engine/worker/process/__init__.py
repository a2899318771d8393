"""The worker as a process: its connections, its main loop and its warm-up."""
