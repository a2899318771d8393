"""The worker as a process: its environment, its connections, its main loop and its warm-up."""
